"""Balanced, shuffled training centres, as gzip TFRecord shards with a manifest."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ffnflow import layout
from ffnflow.artifacts.atomic import atomic_path, remove_partial_files
from ffnflow.artifacts.manifest import Manifest
from ffnflow.artifacts.partitions import Partitions, open_partitions
from ffnflow.artifacts.tfrecord import RecordEncoder
from ffnflow.errors import UserError
from ffnflow.log import log, warn
from ffnflow.runtime.comm import Comm
from ffnflow.runtime.machine import Machine
from ffnflow.sampling.classes import FAR, NEAR, warn_of_absent_classes
from ffnflow.sampling.coordinates import SHARD_SIZE, Census
from ffnflow.settings.jobs import CoordinateJob
from ffnflow.settings.mask import SparseDraw
from ffnflow.settings.stages import CoordinateRules


def build_coordinates(job: CoordinateJob, machine: Machine) -> list[Path]:
    sources = [open_partitions(name, str(path)) for name, path in sorted(job.partitions.items())]
    if "class_voxels" in sources[0].classes.attributes:
        warn_of_absent_classes([one.classes.attributes["class_voxels"] for one in sources])
    path = layout.manifest(job.label)
    write_coordinates(sources, job.rules, job.seed, path, machine.comm, job.sparse)
    return [path.parent]


def _sparse_quotas(census: Census, draw: SparseDraw, names: Sequence[str]) -> np.ndarray:
    wanted = np.zeros_like(census.sizes).reshape(len(names), 256)
    wanted[:, NEAR] = math.floor(draw.samples * draw.true_ratio)
    wanted[:, FAR] = draw.samples - wanted[:, NEAR]
    quotas = np.minimum(wanted, census.sizes.reshape(wanted.shape))  # without replacement
    for volume, side in np.argwhere(quotas < wanted):
        warn(
            f"{names[volume]} has {quotas[volume, side]:,} centres "
            f"{'near' if side == NEAR else 'far from'} the mask, not {wanted[volume, side]:,}."
        )
    if not quotas.any():
        raise UserError(f"No centre suits sampling.true_ratio {draw.true_ratio}. Use 0.8.")
    return quotas.ravel()


def _by_class(counts: np.ndarray, classes: np.ndarray) -> dict[str, int]:
    pooled = counts.reshape(-1, 256).sum(axis=0)
    return {str(c): int(pooled[c]) for c in classes}


def write_coordinates(
    sources: Sequence[Partitions],
    rules: CoordinateRules,
    seed: int,
    path: Path,
    comm: Comm,
    sparse: SparseDraw | None = None,
) -> Manifest:
    """Write the shards beside the manifest at `path`. The manifest comes last."""
    margin, names = rules.margin or (0, 0, 0), [source.name for source in sources]
    census = Census(sources, margin, rules.include_background, comm, apart=bool(sparse))
    if sparse:
        quotas = _sparse_quotas(census, sparse, names)
    else:
        quotas = census.equal_quotas(rules.max_per_class)
    classes = np.unique(np.flatnonzero(census.sizes) % 256)
    count = math.ceil(quotas.sum() / SHARD_SIZE)
    if comm.rank == 0:
        for stale in (path, *path.parent.glob("coordinates-*-of-*.tfrecord.gz")):
            stale.unlink(missing_ok=True)
        remove_partial_files(path.parent)
    comm.barrier()

    written, encode = [], RecordEncoder(names)
    for shard in census.draw(quotas, np.random.default_rng(seed)):
        name = f"coordinates-{shard.index:05d}-of-{count:05d}.tfrecord.gz"
        with atomic_path(path.parent / name) as partial:
            partial.write_bytes(encode(shard.centers, shard.volumes))
        content = np.column_stack([shard.volumes, shard.centers]).astype("<i8")
        written.append((shard.index, name, len(content), hashlib.sha256(content.data).digest()))

    shards = sorted(shard for of_rank in comm.allgather(written) for shard in of_rank)
    manifest = Manifest(
        volumes=names,
        shards={name: records for _, name, records, _ in shards},
        available=_by_class(census.sizes, classes),
        drawn=_by_class(quotas, classes),
        rules=rules.model_dump(mode="json"),
        digest=hashlib.sha256(b"".join(digest for *_, digest in shards)).hexdigest(),
    )
    if comm.rank == 0:
        manifest.write(path)
    log.info(f"{quotas.sum():,} records from {len(classes)} classes. Ranks: {comm.size}.")
    return manifest
