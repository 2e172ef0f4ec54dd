"""Chooses a run's checkpoint on the validation volumes, saves it as the model, and tests it."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ffnflow import layout
from ffnflow.errors import UserError
from ffnflow.geometry import add
from ffnflow.io.checkpoints import MAIN_PART, Checkpoints, evenly_spaced, model_weights
from ffnflow.io.documents import Arrays, below, prefixed, write_archive, write_json
from ffnflow.io.models import card_of, save_model
from ffnflow.io.training import Training
from ffnflow.metrics.counts import Counts
from ffnflow.models import weights
from ffnflow.settings.jobs import EvaluateJob
from ffnflow.settings.stages import MOST_PICTURES
from ffnflow.settings.training import BackendSettings
from ffnflow.stages.held_out import read_held_out, score_examples
from ffnflow.stages.runner import Machine
from ffnflow.tasks.create import create_task
from ffnflow.training.devices import claim_device
from ffnflow.training.examples import Examples
from ffnflow.training.task import Finished, Task
from ffnflow.training.team import form_team

log = logging.getLogger(__name__)


def evaluate_model(job: EvaluateJob, machine: Machine) -> None:
    files = layout.RunFiles(job.label)
    training = Training.read(files.training)
    claim_device(form_team(machine.comm, 0), BackendSettings(), machine.threads, machine.needs_gpu)
    task = create_task(job.run)
    held_out = read_held_out(files.held_out, training.normalisation, job.run.model.membrane)
    variables = task.parts[MAIN_PART].network.weights

    sweep, candidates = [], []
    validation = held_out.get("validation")
    for step, arrays in _checkpoints(training, job.checkpoints if validation else 1, job.max_step):
        weights.assign(variables, arrays, training.folder)
        finished = score_examples(task, validation, job.batch_size) if validation else []
        result = _pooled(task, finished)
        candidates.append((task.merit(result["scores"]), step, arrays, finished))
        candidates = [max(candidates, key=lambda candidate: candidate[:2])]
        if validation:
            sweep.append({"step": step, **result})
            _log(f"Step {step} on validation", task, result)
    if not candidates:
        raise UserError(f"{training.folder} has no checkpoint. Use `--forcerun train_model`.")
    [(_, step, arrays, finished)] = candidates
    weights.assign(variables, arrays, training.folder)

    roles: dict[str, dict[str, Any]] = {}
    pictures: Arrays = {}
    for role, examples in held_out.items():
        scored = (
            finished if role == "validation" else score_examples(task, examples, job.batch_size)
        )
        roles[role], shown = _describe(task, examples, scored)
        pictures |= prefixed(role, shown)
        _log(f"The model (step {step}) on {role}", task, roles[role])
    card = card_of(training.run, training.voxel_size, training.normalisation, step)
    save_model(files.model, card, arrays)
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


def _pooled(task: Task, finished: Iterable[Finished]) -> dict[str, Any]:
    counts = sum((example.counts for example in finished), Counts())
    return {"scores": task.scores(counts), "counts": counts}


def _describe(
    task: Task, examples: Examples, finished: Sequence[Finished]
) -> tuple[dict[str, Any], Arrays]:
    """The scores of a role, of each volume and of each patch; pictures of the best and worst."""
    by_volume, patches = defaultdict(list), []
    ranked = sorted(finished, key=lambda one: task.merit(task.scores(one.counts)), reverse=True)
    for example in ranked:
        volume, center = examples.locate(example.index)
        by_volume[volume.source.name].append(example)
        if example.pictures:  # a tile of plain background has nothing to show
            place = {"volume": volume.source.name, "center": add(center, volume.offset)}
            patches.append({**place, **_pooled(task, [example])})
    ranked = [example for example in ranked if example.pictures]
    pictures = {
        str(rank): example.pictures["xy"]
        for rank, example in enumerate(ranked)
        if rank < MOST_PICTURES or rank >= len(ranked) - MOST_PICTURES
    }
    volumes = {name: _pooled(task, members) for name, members in sorted(by_volume.items())}
    return {**_pooled(task, finished), "volumes": volumes, "patches": patches}, pictures


def _log(what: str, task: Task, result: dict[str, Any]) -> None:
    log.info(f"{what}: " + "  ".join(f"{key} {result['scores'][key]:.3f}" for key in task.headline))
