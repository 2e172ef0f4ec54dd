"""The scales of an export, and their layout as OME-Zarr 0.5."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorstore

from ffnflow.artifacts import zarrs
from ffnflow.geometry import Box, Vec3, VoxelSize, vec3

CHUNK, SHARD = 64, 256


@dataclass(frozen=True)
class Level:
    box: Box  # in its own voxels
    voxel_size: VoxelSize
    factors: Vec3 = (1, 1, 1)  # from the level before


def levels(box: Box, voxel_size: VoxelSize) -> Iterator[Level]:
    """The levels, down to one chunk. Thick sections merge once the other axes have caught up."""
    yield Level(box, voxel_size)
    while max(box.shape) > CHUNK:
        finest = min(size for size, n in zip(voxel_size, box.shape, strict=True) if n > CHUNK)
        factors = vec3(2 if size < 1.5 * finest else 1 for size in voxel_size)
        z, y, x = np.multiply(voxel_size, factors).tolist()
        start, stop = np.floor_divide(box.start, factors), np.ceil(np.divide(box.stop, factors))
        box, voxel_size = Box(vec3(start), vec3(stop)), (z, y, x)
        yield Level(box, voxel_size, factors)


def ome_level(folder: Path, number: int, level: Level, dtype: str, offset_nm: VoxelSize) -> Any:
    shard = [min(SHARD, CHUNK * math.ceil(n / CHUNK)) if n > CHUNK else n for n in level.box.shape]
    codecs = zarrs.sharding([min(CHUNK, n) for n in shard])
    attributes = zarrs.volume_attributes({"resolution": level.voxel_size, "offset": offset_nm}, 3)
    header = level.box.shape, dtype, shard, attributes
    return zarrs.create_zarr_array(folder / str(number), *header, codecs)


def describe_ome(folder: Path, scales: Sequence[Level], offset_nm: VoxelSize, labels: bool) -> None:
    datasets = []
    for number, level in enumerate(scales):
        middle = np.divide(level.voxel_size, 2) + offset_nm  # of the first voxel, as OME places it
        steps = [
            {"type": "scale", "scale": level.voxel_size},
            {"type": "translation", "translation": middle.tolist()},
        ]
        datasets.append({"path": str(number), "coordinateTransformations": steps})
    axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    # By its `type`, our reader tells this from the first release's, which placed corners.
    pyramid = {"axes": axes, "datasets": datasets, "type": _method(labels)}
    ome = {"version": "0.5", "multiscales": [pyramid]}
    zarrs.mark_zarr_group(folder, {"ome": ome | ({"image-label": {}} if labels else {})})


def downsampled(finer: Any, factors: Vec3, box: Box, labels: bool) -> np.ndarray:
    view = tensorstore.downsample(finer, factors, _method(labels))
    return view[box.slices].read().result()


def _method(labels: bool) -> Literal["mode", "mean"]:
    return "mode" if labels else "mean"
