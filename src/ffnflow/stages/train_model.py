"""Trains one run, or continues it."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

from ffnflow import layout
from ffnflow.artifacts.atomic import write_text
from ffnflow.artifacts.checkpoint_folders import choose_folder, lock_training
from ffnflow.artifacts.checkpoints import MAIN_PART, Checkpoints, checkpoint_of
from ffnflow.artifacts.code import code_digests
from ffnflow.artifacts.documents import Arrays
from ffnflow.artifacts.manifest import Manifest
from ffnflow.artifacts.models import read_card, read_weights, weights_digest
from ffnflow.artifacts.provenance import Provenance
from ffnflow.artifacts.statistics import VolumeStatistics
from ffnflow.artifacts.training import Training
from ffnflow.augment.image import check_grey_range
from ffnflow.errors import UserError
from ffnflow.evaluation.held_out import read_held_out
from ffnflow.log import log
from ffnflow.runtime.devices import claim_device
from ffnflow.runtime.machine import Machine
from ffnflow.runtime.team import form_team
from ffnflow.settings.cards import Normalisation
from ffnflow.settings.jobs import TrainJob
from ffnflow.tasks.lookup import task_of
from ffnflow.training.examples import Examples, Records
from ffnflow.training.hooks.validation import Validation
from ffnflow.training.records import ShardedRecords
from ffnflow.training.session import Session

_OF_SPEED = {"intra_threads", "inter_threads", "xla", "loaders", "prefetch"}


def train_model(job: TrainJob, machine: Machine) -> list[Path]:
    run, comm, files = job.run, machine.comm, job.files
    team = form_team(comm, run.backend.server_ranks)
    device = claim_device(team, run.backend, machine)
    inherited = read_card(job.initial_model).normalisation if job.initial_model else None
    initial = read_weights(job.initial_model) if job.initial_model else None
    measured = [VolumeStatistics.read(layout.statistics(name)) for name in job.volumes]
    statistics = [one.seen_by(inherited, run.model.membrane) for one in measured]
    normalisation = _normalisation(statistics, inherited)
    if run.has_one_scale:
        normalisation = normalisation.model_copy(update={"per_volume": False})
        statistics = [one.seen_by(normalisation, run.model.membrane) for one in statistics]
    for one in statistics if run.augment.changes_grey else ():
        check_grey_range(one, run.sampling.norm_factor)
    records: Records = ()
    if job.manifest:
        records = ShardedRecords.of_manifest(job.manifest, cached_shards=2 * run.batch_size + 2)
    elif bare := [one.source.name for one in statistics if not one.labelled_voxels]:
        raise UserError(
            f"Volume {bare[0]!r} has no object to learn from. Check its labels and box."
        )
    volumes = {one.source.name: one.open(len(statistics)) for one in statistics}
    examples = Examples(volumes, records, job.seed)
    task, provenance = task_of(run), _provenance(job, statistics, initial)
    trainable = task.trainable(job.seed)

    with lock_training(files.folder) if comm.rank == 0 else nullcontext():
        folder, planned_steps = comm.ask_chief(
            choose_folder, files.checkpoints, provenance, run.steps
        )
        session, hooks = Session(trainable, run, folder, planned_steps, team), task.hooks(folder)
        if every := run.records.validation_steps:
            patches = read_held_out(files.held_out, normalisation, run.model.membrane)["validation"]
            path, twin = folder / layout.VALIDATION_CURVE, task.trainable(to_score=True)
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
                parameters=trainable.parts[MAIN_PART].network.count_params(),
                backend=session.backend.name,
                device=device,
                labelled_voxels=sum(one.labelled_voxels for one in statistics),
                voxel_size=statistics[0].voxel_size,
                normalisation=normalisation,
            ).write(files.training)
    return [Checkpoints(folder).path(now.step)]


def _provenance(
    job: TrainJob, statistics: Sequence[VolumeStatistics], initial: Arrays | None
) -> Provenance:
    """What decides the weights. Files count by content, never by name or time."""
    task, inputs = task_of(job.run), dict[str, Any](random_seed=job.seed)
    if job.manifest:
        inputs["coordinates"] = Manifest.read(job.manifest).digest
    if initial:
        inputs["init_from"] = weights_digest(initial)
    if job.run.model.code:
        inputs["the network's code"] = code_digests(job.run.model.code)
    for number, one in enumerate(statistics, 1):
        z, y, x = one.voxel_size or (1, 1, 1)
        facts: dict[str, Any] = {"labels": {"content": one.labels_digest}}
        facts["equal_voxel_sides"] = [z == y, y == x, x == z]
        for name, its in zip(("image", "membrane"), one.channels, strict=False):
            facts[name] = {"content": its.digest, "mean": its.mean, "stddev": its.stddev}
        if one.surroundings_digest:
            facts["surroundings"] = {"content": one.surroundings_digest}
        facts |= task.training_facts(one)
        inputs |= {f"volume{number}.{key}": fact for key, fact in facts.items()}
    untracked = {
        **dict.fromkeys(("steps", "records", "init_from", "segmentation"), True),
        "model": {"adaptive_norm"},
        "backend": _OF_SPEED if job.run.backend.server_ranks else True,  # only those depend on it
    }
    return Provenance.of(job.revision, job.run, inputs, untracked | task.untracked)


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
