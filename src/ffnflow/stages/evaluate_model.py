"""Chooses a run's checkpoint on the validation volumes, saves it as the model, and tests it."""

import logging
from collections.abc import Iterator

from ffnflow import layout
from ffnflow.errors import UserError
from ffnflow.io.checkpoints import Checkpoints, evenly_spaced, model_weights
from ffnflow.io.documents import Arrays, below, prefixed, write_archive, write_json
from ffnflow.io.models import AffinityCard, card_of, save_model
from ffnflow.io.training import Training
from ffnflow.settings.jobs import EvaluateJob
from ffnflow.settings.training import BackendSettings
from ffnflow.stages.held_out import Assessment, Scorer, read_held_out
from ffnflow.stages.patch_scorer import PatchScorer
from ffnflow.stages.runner import Machine
from ffnflow.stages.segment_scorer import SegmentScorer
from ffnflow.tasks.create import create_task
from ffnflow.training.devices import claim_device
from ffnflow.training.team import form_team

log = logging.getLogger(__name__)


def evaluate_model(job: EvaluateJob, machine: Machine) -> None:
    files = layout.RunFiles(job.label)
    training = Training.read(files.training)
    claim_device(form_team(machine.comm, 0), BackendSettings(), machine.threads, machine.needs_gpu)
    held_out = read_held_out(files.held_out, training.normalisation, job.run.model.membrane)
    card = card_of(job.run, training.voxel_size, training.normalisation, 0)
    scorer: Scorer = (
        SegmentScorer(card, held_out, files, job.initial_model)
        if isinstance(card, AffinityCard)
        else PatchScorer(card, held_out, create_task(job.run), job.batch_size)
    )

    sweep, best, validates = [], None, "validation" in held_out
    for step, arrays in _checkpoints(training, job.checkpoints if validates else 1, job.max_step):
        found = scorer.assess("validation", arrays, None) if validates else None
        if found:
            sweep.append({"step": step, **{key: found.result[key] for key in ("scores", "counts")}})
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
    log.info(f"{what}: " + "  ".join(f"{key} {scores[key]:.3f}" for key in scorer.headline))
