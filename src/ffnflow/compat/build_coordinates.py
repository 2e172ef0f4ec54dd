"""The flags of the original build_coordinates.py, and of its MPI fork."""

import math
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from ffnflow.artifacts.atomic import atomic_path
from ffnflow.artifacts.partitions import open_partitions
from ffnflow.artifacts.tfrecord import RecordEncoder
from ffnflow.compat.flags import Flags, named_volumes, refuse_overwriting
from ffnflow.log import log
from ffnflow.runtime.machine import Machine
from ffnflow.sampling.coordinates import SHARD_SIZE, Census
from ffnflow.settings.base import Extent


class CoordinateFlags(Flags):
    partition_volumes: str
    """name:path:dataset, separated by commas."""
    coordinate_output: Path
    """The one gzip TFRecord file to write."""
    margin: Extent
    """z,y,x: voxels to leave out at the border."""
    max_samples: PositiveInt | None = None
    """The most records for each class."""
    ignore_zero: bool = False
    """Leave out class 0."""
    seed: NonNegativeInt = 0
    """Decides the draw and the order."""


def main(arguments: Sequence[str], machine: Machine) -> None:
    flags, comm = CoordinateFlags.parse("build_coordinates", arguments), machine.comm
    references = named_volumes("partition_volumes", flags.partition_volumes)
    sources = [open_partitions(name, reference) for name, reference in references.items()]
    output = flags.coordinate_output.expanduser().resolve()
    refuse_overwriting(output, list(references.values()))
    census = Census(sources, flags.margin, not flags.ignore_zero, comm)
    quotas, encode = census.equal_quotas(flags.max_samples), RecordEncoder(list(references))
    output.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(comm.ask_chief(tempfile.mkdtemp, "", f".{output.name}.", output.parent))
    try:
        for shard in census.draw(quotas, np.random.default_rng(flags.seed)):
            (scratch / str(shard.index)).write_bytes(encode(shard.centers, shard.volumes))
        comm.barrier()
        if comm.rank == 0:
            # Gzip members laid end to end are one gzip file, so nothing is compressed twice.
            with atomic_path(output) as partial, partial.open("wb") as file:
                for index in range(math.ceil(quotas.sum() / SHARD_SIZE)):
                    file.write((scratch / str(index)).read_bytes())
    finally:
        if comm.rank == 0:
            shutil.rmtree(scratch)
    log.info(f"{quotas.sum():,} records from {(quotas > 0).sum()} classes. Ranks: {comm.size}.")
