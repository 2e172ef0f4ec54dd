"""What decides a training's weights. It needs no TensorFlow, so `ffnflow check` can ask too."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from ffnflow.artifacts.code import code_digests
from ffnflow.artifacts.provenance import Provenance
from ffnflow.artifacts.statistics import VolumeStatistics
from ffnflow.settings.cards import Normalisation, Scale
from ffnflow.settings.jobs import TrainJob
from ffnflow.settings.runs import Run
from ffnflow.tasks.lookup import task_of

_OF_SPEED = {"intra_threads", "inter_threads", "xla", "loaders", "prefetch"}


def as_trained_on(
    run: Run, measured: Sequence[VolumeStatistics], inherited: Normalisation | None
) -> tuple[list[VolumeStatistics], Normalisation]:
    """The training volumes on the scales that the run gives them, and its model's scale."""
    statistics = [one.seen_by(inherited, run.model.membrane) for one in measured]
    normalisation = _normalisation(statistics, inherited)
    if run.has_one_scale:
        normalisation = normalisation.model_copy(update={"per_volume": False})
        statistics = [one.seen_by(normalisation, run.model.membrane) for one in statistics]
    return statistics, normalisation


def training_provenance(
    job: TrainJob,
    statistics: Sequence[VolumeStatistics],
    coordinates: str | None,
    initial: str | None,
) -> Provenance:
    """Files count by content: `coordinates` and `initial`, the first weights, are digests."""
    task, inputs = task_of(job.run), dict[str, Any](random_seed=job.seed)
    if coordinates:
        inputs["coordinates"] = coordinates
    if initial:
        inputs["init_from"] = initial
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
    greys = [one.grey.tissue for one in statistics if one.grey and one.grey.tissue]
    sizes = sorted({one.voxel_size for one in statistics if one.voxel_size})
    scale = _average(images)
    return Normalisation(
        mean=scale.mean,
        stddev=scale.stddev,
        per_volume=not fixed or len({(image.mean, image.stddev) for image in images}) > 1,
        equalised=any(one.equalised for one in statistics),
        grey=_average(greys) if greys else None,
        voxel_sizes=tuple(sizes) if len(sizes) > 1 else (),
    )


def _average(scales: Sequence[Scale]) -> Scale:
    return Scale(mean=fmean(one.mean for one in scales), stddev=fmean(one.stddev for one in scales))
