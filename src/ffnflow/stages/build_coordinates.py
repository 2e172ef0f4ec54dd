"""Balanced, shuffled training centres, as gzip TFRecord shards with a manifest."""

import hashlib
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ffnflow import layout
from ffnflow.comm import Comm
from ffnflow.io.atomic import atomic_path, remove_partial_files
from ffnflow.io.manifest import Manifest
from ffnflow.io.partitions import Partitions, open_partitions
from ffnflow.io.tfrecord import encode_records
from ffnflow.sampling.coordinates import SHARD_SIZE, Census
from ffnflow.settings.jobs import CoordinateJob
from ffnflow.settings.stages import CoordinateRules
from ffnflow.stages.runner import Machine

log = logging.getLogger(__name__)


def build_coordinates(job: CoordinateJob, machine: Machine) -> None:
    sources = [open_partitions(name, str(path)) for name, path in sorted(job.partitions.items())]
    write_coordinates(sources, job.rules, job.seed, layout.manifest(job.label), machine.comm)


def write_coordinates(
    sources: Sequence[Partitions], rules: CoordinateRules, seed: int, path: Path, comm: Comm
) -> Manifest:
    """Write the shards beside the manifest at `path`. The manifest comes last."""
    margin, names = rules.margin or (0, 0, 0), [source.name for source in sources]
    census = Census(sources, margin, rules.include_background, comm)
    quotas = census.equal_quotas(rules.max_per_class)
    count = math.ceil(quotas.sum() / SHARD_SIZE)
    if comm.rank == 0:
        for stale in (path, *path.parent.glob("coordinates-*-of-*.tfrecord.gz")):
            stale.unlink(missing_ok=True)
        remove_partial_files(path.parent)
    comm.barrier()

    written = []
    for shard in census.draw(quotas, np.random.default_rng(seed)):
        name = f"coordinates-{shard.index:05d}-of-{count:05d}.tfrecord.gz"
        with atomic_path(path.parent / name) as partial:
            partial.write_bytes(encode_records(shard.centers, shard.volumes, names))
        content = np.column_stack([shard.volumes, shard.centers]).astype("<i8")
        written.append((shard.index, name, len(content), hashlib.sha256(content.data).digest()))

    shards = sorted(shard for of_rank in comm.allgather(written) for shard in of_rank)
    manifest = Manifest(
        volumes=names,
        shards={name: records for _, name, records, _ in shards},
        available={str(c): int(census.sizes[c]) for c in np.flatnonzero(census.sizes)},
        per_class=int(quotas.max()),
        rules=rules.model_dump(mode="json"),
        digest=hashlib.sha256(b"".join(digest for *_, digest in shards)).hexdigest(),
    )
    if comm.rank == 0:
        manifest.write(path)
    log.info(
        f"{quotas.sum():,} records, {manifest.per_class:,} for each of {len(manifest.available)} "
        f"classes. Ranks: {comm.size}."
    )
    return manifest
