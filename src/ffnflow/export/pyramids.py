"""OME-Zarr 0.5 and Neuroglancer precomputed: the same scales, laid out in two ways."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorstore

from ffnflow.artifacts import zarrs
from ffnflow.artifacts.atomic import write_text
from ffnflow.geometry import Box, Vec3, VoxelSize, vec3
from ffnflow.volumes.formats.stored import file_store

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


def precomputed_level(folder: Path, number: int, level: Level, dtype: str, labels: bool) -> Any:
    """Create a level, and return a z,y,x view of it. Levels must be created in order."""
    chunks = np.ceil(np.divide(level.box.shape, CHUNK))
    # A chunk's number interleaves the bits of its place, so the lowest two of each axis are a box.
    bits = np.ceil(np.log2(chunks)).astype(int)
    in_shard = int(np.minimum(bits, 2).sum())
    sharding = {
        "@type": "neuroglancer_uint64_sharded_v1",
        "hash": "identity",
        "preshift_bits": in_shard,
        "minishard_bits": 0,
        "shard_bits": int(bits.sum()) - in_shard,
        "minishard_index_encoding": "gzip",
        "data_encoding": "gzip",
    }
    scale = {
        "key": str(number),
        "size": level.box.shape[::-1],
        "voxel_offset": level.box.start[::-1],
        "resolution": level.voxel_size[::-1],
        "chunk_size": [CHUNK] * 3,
        "encoding": "compressed_segmentation" if labels else "raw",
        "sharding": sharding,
    }
    kind = {"type": "segmentation" if labels else "image", "data_type": dtype, "num_channels": 1}
    spec = {
        "driver": "neuroglancer_precomputed",
        "kvstore": file_store(folder),
        "multiscale_metadata": kind,
        "scale_metadata": scale,
        "store_data_equal_to_fill_value": True,  # other readers take a missing chunk for an error
    }
    with zarrs.writing_to(folder):
        return tensorstore.open(spec, create=True, open=True).result()[..., 0].T


def announce_meshes(folder: Path, name: str) -> None:
    info = json.loads((folder / "info").read_bytes())
    write_text(folder / "info", json.dumps(info | {"mesh": name}))


def downsampled(finer: Any, factors: Vec3, box: Box, labels: bool) -> np.ndarray:
    view = tensorstore.downsample(finer, factors, _method(labels))
    return view[box.slices].read().result()


def _method(labels: bool) -> Literal["mode", "mean"]:
    return "mode" if labels else "mean"
