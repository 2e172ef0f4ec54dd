"""The centres that a run is validated and tested on. Training waits for them, so that a
held-out volume without any is found before the long job and not after it."""

import logging
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from ffnflow.artifacts.documents import write_json
from ffnflow.artifacts.partitions import Partitions, open_partitions
from ffnflow.errors import UserError
from ffnflow.geometry import round_up
from ffnflow.runtime.comm import Comm
from ffnflow.runtime.machine import Machine
from ffnflow.sampling.coordinates import Census
from ffnflow.settings.jobs import HeldOutJob
from ffnflow.settings.volumes import VolumeSource
from ffnflow.volumes.labelled import LabelledVolume

log = logging.getLogger(__name__)


def choose_held_out(job: HeldOutJob, machine: Machine) -> None:
    centers: dict[str, list[tuple[str, list[int]]]] = {}
    choosers: dict[str, dict[str, Callable[..., np.ndarray]]] = defaultdict(dict)
    for role, files in job.partitions.items():
        for name, path in files.items():
            choosers[role][name] = partial(_balanced, open_partitions(name, str(path)))
    for role, sources in job.volumes.items():
        choosers[role] = {source.name: partial(_tiles, source) for source in sources}
    for role, of_role in choosers.items():
        centers[role] = []
        shares = np.diff(np.arange(len(of_role) + 1) * job.patches // len(of_role))
        for name, share in zip(sorted(of_role), shares, strict=True):
            chosen = of_role[name](max(share, 1), job, np.random.default_rng(job.seed))
            centers[role] += [(name, center) for center in chosen.tolist()]
    write_json(job.files.held_out, "held-out centres", centers)


def _balanced(
    source: Partitions, count: int, job: HeldOutJob, rng: np.random.Generator
) -> np.ndarray:
    census = Census([source], job.margin, include_background=False, comm=Comm())
    return np.concatenate([s.centers for s in census.draw(census.quotas_for_total(count), rng)])


def _tiles(
    source: VolumeSource, count: int, job: HeldOutJob, rng: np.random.Generator
) -> np.ndarray:
    """The centres of all tiles that hold some truth, or of a random `count` of them."""
    assert job.tile
    corners, lots, found = np.empty((0, 3), int), np.empty(0), 0
    volume = LabelledVolume(source)
    for block in volume.label_box.blocks(round_up((64, 128, 128), job.tile)):
        known = volume.known(block, labels := volume.labels(block))
        if job.needs_objects:
            known &= labels != 0
        for axis, size in enumerate(job.tile):
            known = np.logical_or.reduceat(known, range(0, known.shape[axis], size), axis)
        new = np.argwhere(known) * job.tile + block.start
        corners, lots = np.vstack([corners, new]), np.append(lots, rng.random(len(new)))
        kept, found = np.sort(np.argsort(lots)[:count]), found + len(new)
        corners, lots = corners[kept], lots[kept]
    if not found:
        kinds = "0, ignored or excluded" if job.needs_objects else "ignored or excluded"
        raise UserError(f"{source.name!r} has no truth to score: all of it is {kinds}.")
    log.info(f"{source.name}: chose {len(corners):,} of {found:,} tiles.")
    return corners + (np.array(job.tile) - 1) // 2
