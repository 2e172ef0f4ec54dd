"""Partition files: a gzip uint8 HDF5 dataset of classes, readable by the original tools."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ffnflow.artifacts.documents import FORMAT_VERSION, check_version
from ffnflow.errors import UserError
from ffnflow.geometry import Box, Vec3, vec3
from ffnflow.volumes.volume import Volume, open_volume

BLOCK: Vec3 = (256, 256, 256)  # computed and written at a time
DATASET = "partitions"
BACKGROUND = 0
NEVER = 255


def write_partitions(
    file: h5py.File,
    dataset: str,
    shape: Vec3,
    radius: Vec3,
    blocks: Iterable[tuple[Box, np.ndarray]],
    labelled_boxes: Sequence[Box],
    **attributes: Any,
) -> np.ndarray:
    """Store the blocks inside the border, and return the number of voxels of each class."""
    chunks = tuple(min(64, size) for size in shape)
    array = file.create_dataset(
        dataset, shape, np.uint8, chunks=chunks, fillvalue=NEVER, compression=1
    )
    counts = np.zeros(256, np.int64)
    for box, classes in blocks:
        array[box.slices] = classes
        for section in classes:  # bincount copies its input to int64
            counts += np.bincount(section.ravel(), minlength=256)
    present = np.flatnonzero(counts)
    inner = [box.shrink(radius) for box in labelled_boxes]
    boxes_xyz = [(box.start[::-1], box.shape[::-1]) for box in inner if box.voxels]
    array.attrs.update(
        format_version=FORMAT_VERSION,
        partition_counts=np.array([present, counts[present]]),
        bounding_boxes=np.array(boxes_xyz, np.int64).reshape(-1, 2, 3),
        radius=radius,
        **attributes,
    )
    return counts


@dataclass(frozen=True)
class Partitions:
    name: str  # of the volume
    classes: Volume
    origin: Vec3  # of the first voxel, in the label file
    image_box: Box  # the image at hand, in this file's voxels


def open_partitions(name: str, reference: str) -> Partitions:
    """Open a partition file. Those of the original tools lack our attributes, and cover all."""
    classes = open_volume(reference)
    if classes.dtype != np.uint8:
        raise UserError(f"{reference} holds {classes.dtype}, but partitions are uint8.")
    attributes = classes.attributes
    check_version(Path(reference), attributes.get("format_version", FORMAT_VERSION))
    start, stop = attributes.get("image_box", (classes.box.start, classes.box.stop))
    origin = vec3(attributes.get("origin", (0, 0, 0)))
    return Partitions(name, classes, origin, Box(vec3(start), vec3(stop)))
