"""Trains one run, or continues it."""

import logging
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from statistics import fmean
from typing import Any

from ffnflow import layout
from ffnflow.errors import UserError
from ffnflow.io.atomic import write_text
from ffnflow.io.manifest import Manifest
from ffnflow.io.models import Normalisation
from ffnflow.io.statistics import NormalisedVolume, VolumeStatistics
from ffnflow.io.training import Training
from ffnflow.settings.jobs import TrainJob
from ffnflow.stages.checkpoint_folders import choose_folder, lock_training
from ffnflow.stages.runner import Machine
from ffnflow.tasks.create import create_task
from ffnflow.training.devices import claim_device
from ffnflow.training.examples import Examples
from ffnflow.training.records import ShardedRecords
from ffnflow.training.session import CURVE, Session
from ffnflow.training.task import MAIN_PART

log = logging.getLogger(__name__)


def train_model(job: TrainJob, machine: Machine) -> None:
    run, comm, files = job.run, machine.comm, layout.RunFiles(job.label)
    device = claim_device(comm, run.backend, machine.threads, machine.needs_gpu)
    statistics = [VolumeStatistics.read(layout.statistics(name)) for name in job.volumes]
    manifest = Manifest.read(job.manifest)
    margin = manifest.rules["margin"]
    if manifest.volumes != job.volumes or any(map(operator.lt, margin, run.geometry.margin)):
        raise UserError(
            f"{job.manifest} was built for the volumes {manifest.volumes} with the margin "
            f"{margin}, but this run trains on {job.volumes} and needs "
            f"{list(run.geometry.margin)}. Build the coordinates again."
        )
    volumes = {one.source.name: NormalisedVolume(one, len(statistics)) for one in statistics}
    records = ShardedRecords.of_manifest(job.manifest, cached_shards=2 * run.batch_size + 2)

    with lock_training(files.folder) if comm.rank == 0 else nullcontext():
        identity = _identity(job, manifest, statistics)
        folder, planned_steps = comm.ask_chief(
            choose_folder, files.checkpoints, identity, run.steps
        )
        task = create_task(run, job.seed)
        session = Session(task, run, folder, planned_steps, comm)
        log.info(
            f"Training {job.label} in {folder}. Workers: {run.workers} ({device}). "
            f"Backend: {session.backend.name}."
        )
        now = session.train(Examples(volumes, records, job.seed), machine.stop_request.is_set).now
        if comm.rank == 0:
            write_text(files.curve, (folder / CURVE).read_text())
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
                normalisation=_normalisation(statistics),
            ).write(files.training)


def _identity(
    job: TrainJob, manifest: Manifest, statistics: Sequence[VolumeStatistics]
) -> dict[str, Any]:
    """What decides the weights. Files count by content, never by name or time."""
    volumes = {}
    for number, one in enumerate(statistics, 1):
        z, y, x = one.voxel_size or (1, 1, 1)
        volumes[f"volume{number}"] = {
            "content": one.digest,
            "mean": one.mean,
            "stddev": one.stddev,
            "equal_voxel_sides": [z == y, y == x, x == z],  # all that training takes from them
        }
    settings = job.run.changed(exclude={"steps", "records", "backend"})
    return {**settings, **volumes, "coordinates": {"content": manifest.digest}, "seed": job.seed}


def _normalisation(statistics: Sequence[VolumeStatistics]) -> Normalisation:
    given = {(one.source.mean, one.source.stddev) for one in statistics}
    return Normalisation(
        mean=fmean(one.mean for one in statistics),
        stddev=fmean(one.stddev for one in statistics),
        per_volume=len(given) > 1 or None in given.pop(),
    )
