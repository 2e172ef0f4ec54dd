"""The flags of the original build_coordinates.py, and of its MPI fork."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from ffnflow.compat.flags import Flags, named_volumes, refuse_overwriting
from ffnflow.io.atomic import atomic_path
from ffnflow.io.partitions import open_partitions
from ffnflow.settings.base import Extent
from ffnflow.settings.stages import CoordinateRules
from ffnflow.stages.build_coordinates import write_coordinates
from ffnflow.stages.runner import Machine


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
    rules = CoordinateRules(
        max_per_class=flags.max_samples,
        include_background=not flags.ignore_zero,
        margin=flags.margin,
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(comm.ask_chief(tempfile.mkdtemp, "", f".{output.name}.", output.parent))
    try:
        manifest = write_coordinates(sources, rules, flags.seed, scratch / "manifest.json", comm)
        if comm.rank == 0:
            # Gzip members laid end to end are one gzip file, so nothing is compressed twice.
            with atomic_path(output) as partial, partial.open("wb") as file:
                for shard in manifest.shards:
                    file.write((scratch / shard).read_bytes())
    finally:
        if comm.rank == 0:
            shutil.rmtree(scratch)
