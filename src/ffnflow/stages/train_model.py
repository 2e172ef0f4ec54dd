"""Trains one run, or continues it."""

import logging
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any, cast

from ffnflow import layout
from ffnflow.artifacts.atomic import write_text
from ffnflow.artifacts.checkpoints import MAIN_PART, checkpoint_of
from ffnflow.artifacts.documents import Arrays
from ffnflow.artifacts.manifest import Manifest
from ffnflow.artifacts.models import Normalisation, read_card, read_weights, weights_digest
from ffnflow.artifacts.statistics import VolumeStatistics
from ffnflow.artifacts.training import Training
from ffnflow.augment.image import check_grey_range
from ffnflow.errors import UserError
from ffnflow.evaluation.held_out import read_held_out
from ffnflow.geometry import has_thick_sections
from ffnflow.runtime.devices import claim_device
from ffnflow.runtime.team import form_team
from ffnflow.settings.jobs import TrainJob
from ffnflow.stages.checkpoint_folders import choose_folder, lock_training
from ffnflow.stages.runner import Machine
from ffnflow.tasks.create import create_scoring_task, create_task, task_hooks
from ffnflow.training.examples import Examples, Records
from ffnflow.training.hooks.validation import Validation
from ffnflow.training.records import ShardedRecords
from ffnflow.training.session import Session

log = logging.getLogger(__name__)

_OF_SPEED = {"intra_threads", "inter_threads", "xla", "loaders", "prefetch"}


def train_model(job: TrainJob, machine: Machine) -> None:
    run, comm, files = job.run, machine.comm, layout.RunFiles(job.label)
    team = form_team(comm, run.backend.server_ranks)
    device = claim_device(team, run.backend, machine.threads, machine.needs_gpu)
    inherited = read_card(job.initial_model).normalisation if job.initial_model else None
    initial = read_weights(job.initial_model) if job.initial_model else None
    statistics = [
        VolumeStatistics.read(layout.statistics(name)).seen_by(inherited, run.model.membrane)
        for name in job.volumes
    ]
    normalisation = _normalisation(statistics, inherited)
    if run.has_one_scale:
        normalisation = normalisation.model_copy(update={"per_volume": False})
        statistics = [one.seen_by(normalisation, run.model.membrane) for one in statistics]
    for one in statistics if run.augment.changes_grey else ():
        check_grey_range(one, run.sampling.norm_factor)
    identity, records = _identity(job, statistics, initial), cast(Records, ())
    if job.manifest:
        identity["coordinates"] = {"content": _checked_manifest(job, job.manifest).digest}
        records = ShardedRecords.of_manifest(job.manifest, cached_shards=2 * run.batch_size + 2)
    elif bare := [one.source.name for one in statistics if not one.labelled_voxels]:
        raise UserError(
            f"Volume {bare[0]!r} has no object to learn from. Check its labels and box."
        )
    examples = Examples(
        {one.source.name: one.open(len(statistics)) for one in statistics},
        records,
        job.seed,
    )
    task = create_task(run, job.seed)

    with lock_training(files.folder) if comm.rank == 0 else nullcontext():
        folder, planned_steps = comm.ask_chief(
            choose_folder, files.checkpoints, identity, run.steps
        )
        session, hooks = Session(task, run, folder, planned_steps, team), task_hooks(run, folder)
        if every := run.records.validation_steps:
            patches = read_held_out(files.held_out, normalisation, run.model.membrane)["validation"]
            path, twin = folder / layout.VALIDATION_CURVE, create_scoring_task(run)
            hooks.append(Validation(path, every, twin, patches, session.backend, session.slots))
        log.info(
            f"Training {job.label} in {folder}. Workers: {run.workers} ({device}). "
            f"Backend: {session.backend.name}."
        )
        start = checkpoint_of(initial) if initial else None
        now = session.train(examples, machine.stop_request.is_set, hooks, start).now
        if comm.rank == 0:
            write_text(files.curve, (folder / layout.CURVE).read_text())
            Training(
                run=run,
                folder=folder,
                steps=now.step,
                seconds=now.seconds,
                fovs=int(now.totals["fovs"]),
                parameters=task.parts[MAIN_PART].network.count_params(),
                backend=session.backend.name,
                device=device,
                labelled_voxels=sum(one.labelled_voxels for one in statistics),
                voxel_size=statistics[0].voxel_size,
                normalisation=normalisation,
            ).write(files.training)


def _checked_manifest(job: TrainJob, path: Path) -> Manifest:
    """A stage that is run by hand may find coordinates from an older config."""
    assert job.run.task != "affinity"
    manifest, needed = Manifest.read(path), job.run.geometry.margin
    margin = manifest.rules["margin"]
    if manifest.volumes != job.volumes or any(map(operator.lt, margin, needed)):
        raise UserError(
            f"{path} was built for the volumes {manifest.volumes} with the margin "
            f"{margin}, but this run trains on {job.volumes} and needs {list(needed)}. "
            "Build the coordinates again."
        )
    return manifest


def _identity(
    job: TrainJob,
    statistics: Sequence[VolumeStatistics],
    initial: Arrays | None,
) -> dict[str, Any]:
    """What decides the weights. Files count by content, never by name or time."""
    asynchronous = job.run.backend.server_ranks > 0
    identity = job.run.changed(
        {
            **dict.fromkeys(("steps", "records", "init_from", "segmentation"), True),
            "model": {"adaptive_norm"},
            # An FFN's follows the device unless it is given, so a run must outlast a change of it.
            "optimizer": {"precision"} if job.run.task == "ffn" else set(),
            "backend": _OF_SPEED if asynchronous else True,
        }
    )
    identity["random_seed"] = job.seed
    if initial:
        identity["init_from"] = {"content": weights_digest(initial)}
    for number, one in enumerate(statistics, 1):
        z, y, x = one.voxel_size or (1, 1, 1)
        identity[f"volume{number}"] = {
            "labels": {"content": one.labels_digest},
            "equal_voxel_sides": [z == y, y == x, x == z],
            **{
                name: {"content": channel.digest, "mean": channel.mean, "stddev": channel.stddev}
                for name, channel in zip(("image", "membrane"), one.channels, strict=False)
            },
        }
        if job.run.task == "affinity":
            identity[f"volume{number}"] |= {
                "thick_sections": has_thick_sections(one.voxel_size),
                "foreground": {"content": job.run.model.foreground and one.foreground_digest},
            }
    return identity


def _normalisation(
    statistics: Sequence[VolumeStatistics], inherited: Normalisation | None
) -> Normalisation:
    images = [one.channels[0] for one in statistics]
    given = all(None not in (one.source.mean, one.source.stddev) for one in statistics)
    fixed = given or (inherited and not inherited.per_volume)
    return Normalisation(
        mean=fmean(image.mean for image in images),
        stddev=fmean(image.stddev for image in images),
        per_volume=not fixed or len({(image.mean, image.stddev) for image in images}) > 1,
        equalised=any(one.equalised for one in statistics),
    )
