"""Chooses a run's checkpoint on the validation volumes, saves it as the model, and tests it."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from ffnflow import layout
from ffnflow.artifacts.checkpoints import Checkpoints, evenly_spaced, model_weights
from ffnflow.artifacts.documents import Arrays, below, prefixed, write_archive, write_json
from ffnflow.artifacts.models import ModelCard, card_of, save_model
from ffnflow.artifacts.training import Training
from ffnflow.errors import UserError
from ffnflow.evaluation.held_out import Assessment, Scorer, read_held_out
from ffnflow.evaluation.patch_scorer import PatchScorer
from ffnflow.evaluation.segment_scorer import SegmentScorer
from ffnflow.runtime.devices import claim_device
from ffnflow.runtime.team import form_team
from ffnflow.settings.jobs import EvaluateJob
from ffnflow.settings.training import BackendSettings
from ffnflow.stages.runner import Machine
from ffnflow.tasks.create import create_scoring_task

log = logging.getLogger(__name__)


def evaluate_model(job: EvaluateJob, machine: Machine) -> None:
    files = layout.RunFiles(job.label)
    training = Training.read(files.training)
    claim_device(form_team(machine.comm, 0), BackendSettings(), machine.threads, machine.needs_gpu)
    card = card_of(job.run, training.voxel_size, training.normalisation, 0)
    scorer, held_out = _scorer(job, card)

    sweep, best, validates = [], None, "validation" in held_out
    for step, arrays in _checkpoints(training, job.checkpoints if validates else 1, job.max_step):
        found = scorer.assess("validation", arrays, None) if validates else None
        if found:
            kept = found.result.keys() & {"scores", "counts", "trials"}
            sweep.append({"step": step, **{key: found.result[key] for key in sorted(kept)}})
            _log(f"Step {step} on validation", scorer, found)
        if not (best and best[2] and found) or found.merit >= best[2].merit:
            best = step, arrays, found
    if not best:
        raise UserError(f"{training.folder} has no checkpoint. Use `--forcerun train_model`.")
    step, arrays, chosen = best

    roles, pictures = {}, Arrays()
    for role in held_out:
        found = chosen if chosen and role == "validation" else scorer.assess(role, arrays, chosen)
        roles[role] = found.result
        pictures |= prefixed(role, found.pictures)
        _log(f"The model (step {step}) on {role}", scorer, found)
    save_model(files.model, scorer.finish(arrays, chosen).model_copy(update={"step": step}), arrays)
    write_archive(files.pictures, "pictures", {}, pictures)
    write_json(files.evaluation, "evaluation", {"step": step, "sweep": sweep, "roles": roles})


def _scorer(job: EvaluateJob, card: ModelCard) -> tuple[Scorer, list[str]]:
    """Also returns the roles that it scores."""
    if card.task == "affinity":
        return SegmentScorer(card, job), list(job.segmented)
    path = layout.RunFiles(job.label).held_out
    held_out = read_held_out(path, card.normalisation, card.model.membrane)
    patches = PatchScorer(card, held_out, create_scoring_task(job.run), job.batch_size)
    if card.task == "ffn" and job.segmented:
        return _WithPatches(SegmentScorer(card, job), patches, set(held_out)), list(job.segmented)
    return patches, list(held_out)


class _WithPatches:
    """An FFN that is chosen by its segmentations still has patch scores, where there are labels."""

    def __init__(self, segments: Scorer, patches: Scorer, labelled_roles: set[str]) -> None:
        self._segments, self._patches, self._labelled_roles = segments, patches, labelled_roles
        self.headline: Sequence[str] = (*patches.headline, *segments.headline)

    def assess(self, role: str, arrays: Arrays, chosen: Assessment | None) -> Assessment:
        whole = self._segments.assess(role, arrays, chosen)
        if role not in self._labelled_roles:
            return whole
        local = self._patches.assess(role, arrays, chosen)
        result = _merged(local.result, whole.result)
        return Assessment(whole.merit + local.merit, result, whole.pictures | local.pictures)

    def finish(self, arrays: Arrays, chosen: Assessment | None) -> ModelCard:
        return self._segments.finish(arrays, chosen)


def _merged(a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
    """The two results share only sections, and no figure."""
    return a | {key: _merged(a[key], value) if key in a else value for key, value in b.items()}


def _checkpoints(
    training: Training, most: int, max_step: int | None
) -> Iterator[tuple[int, Arrays]]:
    """Evenly spaced among those that were kept, and including the last."""
    checkpoints = Checkpoints(training.folder)
    steps = [step for step in checkpoints.steps() if step <= training.steps]
    if max_step and steps and steps[0] > max_step:
        raise UserError(f"evaluation.max_step is {max_step}, but the checkpoints kept are {steps}.")
    for step in evenly_spaced([step for step in steps if step <= (max_step or step)], most):
        if whole := checkpoints.read_if_whole(step, "learner/"):
            yield step, model_weights(below("learner", whole[1]))


def _log(what: str, scorer: Scorer, assessment: Assessment) -> None:
    scores = assessment.result["scores"]
    figures = (f"{key} {scores[key]:.3f}" for key in scorer.headline if key in scores)
    log.info(f"{what}: {'  '.join(figures)}")
