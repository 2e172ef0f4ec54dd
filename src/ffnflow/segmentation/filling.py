"""The nearest segment of unsegmented voxels."""

import functools

import numpy as np
from scipy import ndimage, spatial

from ffnflow.geometry import Box, Vec3, VoxelSize
from ffnflow.volumes.volume import Reader


def fill(segments: np.ndarray, voxel_size: VoxelSize) -> tuple[np.ndarray, np.ndarray]:
    """Each voxel's nearest segment, and its distance in nm."""
    if not segments.any():
        return segments, np.full(segments.shape, np.inf, np.float32)
    distance, nearest = ndimage.distance_transform_edt(
        segments == 0, voxel_size, return_indices=True
    )
    return segments[tuple(nearest)], distance.astype(np.float32)


class NearestSegment:
    """Finds the segment nearest to given voxels, in a volume that is read block by block."""

    def __init__(self, read: Reader, bounds: Box, block: Vec3, voxel_size: VoxelSize) -> None:
        self._read, self._blocks, self._size = read, list(bounds.blocks(block)), voxel_size
        self._firsts = np.array([box.start for box in self._blocks])
        self._lasts = np.array([box.stop for box in self._blocks]) - 1
        self._surface = functools.lru_cache(27)(self._find_surface)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """uint64 ids for (n, 3) voxels that lie close together. 0 if there is no segment."""
        best, ids = np.full(len(points), np.inf), np.zeros(len(points), np.uint64)
        gaps = self._gaps(self._firsts, self._lasts, points.min(axis=0), points.max(axis=0))
        for block in np.argsort(gaps):
            if gaps[block] >= best.max():
                break
            each = self._gaps(self._firsts[block], self._lasts[block], points, points)
            unsure = np.flatnonzero(each < best)
            surface = self._surface(block) if len(unsure) else None
            if surface:
                tree, labels = surface
                distances, which = tree.query(points[unsure] * self._size)
                closer = distances < best[unsure]
                best[unsure[closer]] = distances[closer]
                ids[unsure[closer]] = labels[which[closer]]
        return ids

    def _gaps(
        self, first: np.ndarray, last: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> np.ndarray:
        """The distances between boxes, given their first and last voxels."""
        return np.linalg.norm(np.maximum(first - high, low - last).clip(0) * self._size, axis=-1)

    def _find_surface(self, block: int) -> tuple[spatial.KDTree, np.ndarray] | None:
        """A tree of the voxels beside a 0 or on the block's face, and their ids."""
        box = self._blocks[block]
        labels = self._read(box)
        surface = (labels != 0) & ~ndimage.binary_erosion(labels != 0)
        if not surface.any():
            return None
        places = (np.argwhere(surface) + box.start) * self._size
        return spatial.KDTree(places, balanced_tree=False), labels[surface].astype(np.uint64)
