"""Flood filling: a network grows one object at a time, by moving its field of view along it.

Arrays cover the volume and its padding. `owners` is int32: a segment's id, 0 where a voxel is
free, and BLOCKED where it is excluded or padding.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import fastremap
import numpy as np

from ffnflow.geometry import Box, Vec3, add, half, vec3
from ffnflow.metrics.counts import Counts
from ffnflow.metrics.patches import logit
from ffnflow.sampling.moves import best_of_faces
from ffnflow.settings.ffn import FfnGeometry, Thresholds
from ffnflow.settings.segmentation import FloodSettings

BLOCKED = -1

# An image (z, y, x, channels) and a canvas of logits (z, y, x), to the canvas's new middle.
Network = Callable[[np.ndarray, np.ndarray], np.ndarray]

_ONCE_SURE = logit(0.8)


@dataclass(frozen=True)
class Growth:
    box: Box
    mask: np.ndarray  # the object's free voxels in `box`
    keeps_seed: bool
    passes: int
    deleted: int  # voxels that fell from above 0.8 to below 0.5


class Flood:
    def __init__(
        self,
        network: Network,
        image: np.ndarray,
        geometry: FfnGeometry,
        thresholds: Thresholds,
        settings: FloodSettings,
    ) -> None:
        self.geometry, self.settings, self.box = geometry, settings, Box.of_shape(image.shape[:3])
        self._network, self._image = network, image
        self._pad, self._start = logit(thresholds.pad_value), logit(thresholds.init_activation)
        self._move = float(logit(settings.move_threshold or thresholds.move_threshold))
        self._canvas = np.full(self.box.shape, np.nan, np.float32)  # NaN is untouched

    def try_seed(self, seed: Vec3, owners: np.ndarray, segment: int, tally: Counts) -> bool:
        """Whether an object grows from the seed. If so, it gets the id `segment` in `owners`."""
        z, y, x = self.settings.min_boundary_dist
        is_flat = self.geometry.fov[0] == 1  # such a network sees separate images
        near = Box.around(seed, (1, 1, 1)).grow((0 if is_flat else z, y, x)) & self.box
        dropped = None
        if owners[seed] == BLOCKED:
            dropped = "seeds_excluded"
        elif owners[near.slices].max() > 0:
            dropped = "seeds_taken"
        else:
            growth = self.grow(seed, owners, self.box)
            tally["passes"] += growth.passes
            if not growth.keeps_seed:
                dropped = "seeds_lost"
            elif growth.mask.sum() < max(self.settings.min_segment_size, 1):
                dropped = "seeds_too_small"
            else:
                owners[growth.box.slices][growth.mask] = segment
        tally["seeds"] += 1
        if dropped:
            tally[dropped] += 1
        return not dropped

    def grow(self, seed: Vec3, owners: np.ndarray, bounds: Box) -> Growth:
        """Grow one object. The FOV stays inside `bounds`, and its centre on free voxels."""
        geometry, canvas = self.geometry, self._canvas
        centers, queue = bounds.shrink(half(geometry.fov)), deque([seed])
        visited: dict[Vec3, Vec3] = {}  # a position for each cell
        canvas[seed], deleted = self._start, 0
        while queue and canvas[seed] >= self._move:
            here = queue.popleft()
            cell = vec3(
                (at - start + step // 2) // max(step, 1)
                for at, start, step in zip(here, seed, geometry.deltas, strict=True)
            )
            if cell in visited or here not in centers or owners[here] or canvas[here] < self._move:
                continue
            deleted += self._update(here)
            visited[cell] = here
            queue.extend(self._moves(here, owners))
        places = np.array([seed, *visited.values()])
        box = Box(vec3(places.min(0)), add(vec3(places.max(0)), (1, 1, 1)))
        box = box.grow(half(geometry.output_fov)) & bounds
        mask = canvas[box.slices] >= logit(self.settings.segment_threshold)
        keeps_seed = bool(canvas[seed] >= self._move)
        canvas[box.slices] = np.nan
        return Growth(box, mask & (owners[box.slices] == 0), keeps_seed, len(visited), deleted)

    def _moves(self, here: Vec3, owners: np.ndarray) -> list[Vec3]:
        """Each face's best voxel. A blocked one never wins, or objects would end too soon."""
        deltas = self.geometry.deltas
        box = Box.around(here, (1, 1, 1)).grow(deltas)
        usable = np.where(owners[box.slices] == BLOCKED, -np.inf, self._canvas[box.slices])
        return [add(box.start, one) for one in best_of_faces(usable, deltas, deltas, self._move)]

    def _update(self, here: Vec3) -> int:
        """One pass of the network. Returns the number of voxels that it deleted."""
        geometry = self.geometry
        read = self._canvas[Box.around(here, geometry.canvas_fov).slices]
        new = self._network(
            self._image[Box.around(here, geometry.fov).slices],
            np.where(np.isnan(read), self._pad, read),
        )
        old = self._canvas[Box.around(here, geometry.output_fov).slices]
        deleted = np.count_nonzero((old >= _ONCE_SURE) & (new < 0))
        if self.settings.split_bias and new.max() >= self._move:
            new = np.where((old < 0) & (new > old), old, new)
        old[...] = new
        return int(deleted)


def intersect(first: np.ndarray, second: np.ndarray, min_size: int) -> tuple[np.ndarray, int]:
    """A segment for each pair of ids within `first`'s segments, and how many were too small."""
    pairs = np.where(first > 0, first.astype(np.int64) << 32 | second.clip(0), 0)
    ids, sizes = fastremap.unique(pairs, return_counts=True)
    small = ids[(sizes < min_size) & (ids != 0)]
    pieces, _ = fastremap.renumber(fastremap.mask(pairs, small.tolist(), in_place=True))
    return np.where(first == BLOCKED, BLOCKED, pieces.astype(np.int32)), len(small)
