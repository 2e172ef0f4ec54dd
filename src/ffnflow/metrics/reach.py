"""Segments that reach far from their skeleton.

Where few neurons are traced, a merger with an untraced one holds no node that would reveal it.
"""

import functools
import math
from collections import Counter

import numpy as np
from scipy import spatial

from ffnflow.geometry import Box, Vec3, VoxelSize, vec3
from ffnflow.volumes.skeletons import Skeletons

FARTHEST_NM = 2200  # tracers leave out spines and twigs, which are shorter
# In a small volume nothing is that far. There a segment is a merger if it fills too much of the
# volume without being near its skeleton.
NEAR = 1 / 8  # of the volume's longest side
MOST_FILLED = 1 / 4  # of the volume

_SAMPLES_A_SIDE, _SAMPLES_TO_FARTHEST = 32, 8  # at least
_MOST_POINTS_AN_EDGE = 1000


class Reach:
    """Measures from skeletons to a lattice of voxels in a volume of this shape."""

    def __init__(self, skeletons: Skeletons, shape: Vec3, voxel_size: VoxelSize) -> None:
        self.owners, self._size = skeletons.owners, voxel_size
        self._whole = whole = skeletons.uncut or skeletons  # a neuron may run just outside
        longest_nm = np.multiply(shape, voxel_size).max()
        self.near_nm = NEAR * longest_nm
        self._spacing_nm = min(longest_nm / _SAMPLES_A_SIDE, FARTHEST_NM / _SAMPLES_TO_FARTHEST)
        self._steps = vec3(np.maximum(self._spacing_nm // np.array(voxel_size), 1))
        self.samples = math.prod(map(len, self._axes(Box.of_shape(shape))))
        self._edges = whole.edges[np.argsort(whole.owners[whole.edges[:, 0]])]
        self._edge_owners = whole.owners[self._edges[:, 0]]
        self._traced = functools.cache(self._trace)

    def lattice_in(self, box: Box) -> np.ndarray:
        """(n, 3) voxels."""
        return np.stack(np.meshgrid(*self._axes(box), indexing="ij"), axis=-1).reshape(-1, 3)

    def distances(self, owner: int, voxels: np.ndarray) -> np.ndarray:
        """In nm from a skeleton, less its largest radius, so that a cell body is not far."""
        tree, radius_nm = self._traced(owner)
        return tree.query(voxels * self._size)[0] - radius_nm

    def _axes(self, box: Box) -> list[np.ndarray]:
        axes = zip(box.start, box.stop, self._steps, strict=True)
        return [np.arange(math.ceil(start / step) * step, stop, step) for start, stop, step in axes]

    def _trace(self, owner: int) -> tuple[spatial.KDTree, float]:
        """Points along a skeleton, whose nodes may lie far apart, and its largest radius."""
        whole, nodes = self._whole, self._whole.owners == owner
        first, stop = np.searchsorted(self._edge_owners, [owner, owner + 1])
        starts, ends = whole.positions[self._edges[first:stop].T] * self._size
        lengths = np.linalg.norm(ends - starts, axis=1)
        counts = np.ceil(2 * lengths / self._spacing_nm).clip(1, _MOST_POINTS_AN_EDGE).astype(int)
        edge = np.repeat(np.arange(len(counts)), counts)
        along = (np.arange(len(edge)) - (counts.cumsum() - counts)[edge]) / counts[edge]
        points = starts[edge] + along[:, None] * (ends - starts)[edge]
        tree = spatial.KDTree(np.vstack([whole.positions[nodes] * self._size, points]))
        return tree, whole.radii[nodes].max() * self._size[2]


class FarSegments:
    """Finds those of one segmentation, whose lattice may be added block by block."""

    def __init__(self, reach: Reach, at_nodes: np.ndarray) -> None:
        self._reach, self.found = reach, set[int]()
        self._away = Counter[int]()  # samples that are not near the skeleton
        # The segments of one skeleton each. Those of several are mergers anyway.
        pairs = set(zip(at_nodes.tolist(), reach.owners.tolist(), strict=True))
        skeletons = Counter(segment for segment, _ in pairs)
        self._owner_of = {one: owner for one, owner in pairs if one and skeletons[one] == 1}

    def is_in_doubt(self, segment: int) -> bool:
        return segment in self._owner_of and segment not in self.found

    def add(self, voxels: np.ndarray, segments: np.ndarray) -> None:
        """Take voxels of the lattice, and the segment at each."""
        reach, order = self._reach, np.argsort(segments, kind="stable")
        ids, firsts = np.unique(segments[order], return_index=True)
        for segment, own in zip(ids.tolist(), np.split(order, firsts)[1:], strict=True):
            if self.is_in_doubt(segment):
                distances = reach.distances(self._owner_of[segment], voxels[own])
                self._away[segment] += int(np.count_nonzero(distances > reach.near_nm))
                fills_too_much = self._away[segment] > MOST_FILLED * reach.samples
                if fills_too_much or distances.max() > FARTHEST_NM:
                    self.found.add(segment)
