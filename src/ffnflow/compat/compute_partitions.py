"""The flags of the original compute_partitions.py."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import h5py

from ffnflow.artifacts.atomic import atomic_hdf5
from ffnflow.artifacts.partitions import write_partitions
from ffnflow.compat.flags import ExtentFromXyz, Flags, refuse_overwriting
from ffnflow.errors import UserError
from ffnflow.geometry import show, vec3
from ffnflow.log import log
from ffnflow.runtime.machine import Machine
from ffnflow.sampling.partitions import Partitioner, large_objects, object_sizes
from ffnflow.settings.base import Ids, Listed
from ffnflow.settings.stages import DEFAULT_THRESHOLDS, ClassThresholds, Sphere
from ffnflow.volumes.labelled import check_labels
from ffnflow.volumes.volume import open_volume


class PartitionFlags(Flags):
    input_volume: str
    """The labels, as path:dataset."""
    output_volume: str
    """path:dataset. Other datasets of an existing file are kept."""
    thresholds: ClassThresholds = DEFAULT_THRESHOLDS
    """Shares of the box that separate the classes."""
    lom_radius: ExtentFromXyz
    """x,y,z: half the box around each voxel."""
    min_size: int = 10000
    """Objects with fewer voxels count as background."""
    id_whitelist: Ids = ()
    """If given, all other objects count as background."""
    exclusion_regions: Annotated[tuple[float, ...], Listed] = ()
    """x,y,z,r of each sphere that gets no centres."""

    def spheres(self) -> list[Sphere]:
        numbers = self.exclusion_regions
        rows_xyz = [numbers[i : i + 4] for i in range(0, len(numbers), 4)]
        if len(numbers) % 4 or any(row[3] < 0 for row in rows_xyz):
            raise UserError(f"--exclusion_regions: found {list(numbers)}; give x,y,z,r for each.")
        return [Sphere(center=vec3((z, y, x)), radius=radius) for x, y, z, radius in rows_xyz]


def main(arguments: Sequence[str], machine: Machine) -> None:
    flags = PartitionFlags.parse("compute_partitions", arguments)
    labels, radius = check_labels(open_volume(flags.input_volume)), flags.lom_radius
    name, _, dataset = flags.output_volume.rpartition(":")
    if not name or not dataset.strip("/"):
        raise UserError(f"--output_volume: found {flags.output_volume!r}; write path:dataset.")
    output, spheres = Path(name).expanduser().resolve(), flags.spheres()
    refuse_overwriting(output, [flags.input_volume])
    if output.exists() and not h5py.is_hdf5(output):
        raise UserError(f"The output {output} exists, and is not HDF5. Name another file.")
    if not labels.box.shrink(radius).voxels:
        raise UserError(
            f"{flags.input_volume} ({show(labels.shape)}, z,y,x) has no voxel inside a border of "
            f"--lom_radius. Use at most {','.join(str((n - 1) // 2) for n in labels.shape[::-1])}."
        )
    if machine.comm.rank != 0:
        return

    sizes = object_sizes(labels.read, labels.box)
    objects = large_objects(sizes, flags.min_size, flags.id_whitelist or None)
    partitioner = Partitioner(labels.read, labels.box, radius, flags.thresholds, objects, spheres)
    with atomic_hdf5(output, keep_content=True) as file:
        if dataset in file and "partition_counts" not in file[dataset].attrs:
            raise UserError(f"{flags.output_volume} exists, and holds no partitions. Name another.")
        file.pop(dataset, None)
        write_partitions(
            file,
            dataset,
            labels.shape,
            radius,
            partitioner.blocks(machine.threads),
            labels.bounding_boxes(),
            min_size=flags.min_size,
            largest_object=max(sizes.values(), default=0),
        )
    log.info(f"Wrote {flags.output_volume}, with {len(objects)} of {len(sizes)} objects.")
