"""The cell that suits the labelled objects, if they are much thinner or thicker than neurites."""

from collections import Counter

import numpy as np

from ffnflow.geometry import Box, Tiles, Vec3, VoxelSize, vec3
from ffnflow.settings.compact import CELL_NM, cell_for
from ffnflow.volumes.labelled import LabelledVolume

_BLOCK, _MOST_BLOCKS = (16, 256, 256), 64
# In cells across. Neuropil has about 13, and a class such as membranes about 3.
_THINNEST_OBJECTS, _THINNEST_CLASS, _THICKEST = 5, 2, 30
_LEAST_CROSSINGS = 100  # to tell a width by
_LEAST_CELLS = 8  # along each axis of the volume


def cell_for_labels(
    volume: LabelledVolume, box: Box, voxel_size: VoxelSize, are_classes: bool
) -> Vec3:
    usual = cell_for(voxel_size)
    if not (width := usual_width(volume, box, voxel_size, are_classes)):
        return usual
    thinnest = _THINNEST_CLASS if are_classes else _THINNEST_OBJECTS
    fitted = cell_for(voxel_size, np.clip(CELL_NM, width / _THICKEST, width / thinnest))
    return vec3(
        new if new * _LEAST_CELLS <= room else min(new, old)
        for new, old, room in zip(fitted, usual, box.shape, strict=True)
    )


def usual_width(
    volume: LabelledVolume, box: Box, voxel_size: VoxelSize, are_classes: bool
) -> float | None:
    """In nm: how far a line stays in one object, on average and along the axis where that is least.

    Of classes, it is that of the thinnest. None if the labels have too few boundaries.
    """
    voxels, crossings = Counter[tuple[int, int]](), Counter[tuple[int, int]]()  # by axis and class
    blocks = Tiles(box, _BLOCK)
    for index in np.random.default_rng(0).permutation(len(blocks))[:_MOST_BLOCKS]:
        block = blocks[int(index)]
        labels = volume.labels(block)
        known = volume.known(block, labels)
        for axis in range(3):
            ids, is_known = labels.swapaxes(0, axis), known.swapaxes(0, axis)
            here, before = ids[1:], ids[:-1]
            is_counted = is_known[1:] & is_known[:-1]
            if not are_classes:  # among classes, 0 may be the membranes
                is_counted &= here != 0
            is_crossing = is_counted & (here != before)
            for totals, where in ((voxels, is_counted), (crossings, is_crossing)):
                found = np.bincount(here[where].astype(int)) if are_classes else [where.sum()]
                totals.update({(axis, kind): int(n) for kind, n in enumerate(found)})
    widths = [
        voxel_size[axis] * voxels[axis, kind] / count
        for (axis, kind), count in crossings.items()
        if count >= _LEAST_CROSSINGS
    ]
    return min(widths, default=None)
