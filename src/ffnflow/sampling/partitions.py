"""Classes each voxel by the share of the box around it that its own object fills."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import fastremap
import numba
import numpy as np

from ffnflow.geometry import Box, Vec3
from ffnflow.io.partitions import BLOCK, NEVER
from ffnflow.settings.stages import Sphere

log = logging.getLogger(__name__)

Reader = Callable[[Box], np.ndarray]


def object_sizes(labels: Reader, region: Box, block: Vec3 = BLOCK) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for box in region.blocks(block):
        numbers, ids = _renumber(labels(box))
        sizes.update(dict(zip(ids, _count(numbers, len(ids)).tolist(), strict=True)))
    del sizes[0]
    return sizes


def large_objects(sizes: Counter[int], min_size: int, ids: Collection[int] | None) -> set[int]:
    """The objects that get classes: those of at least `min_size` voxels, among `ids` if given."""
    if absent := sorted(set(ids or ()) - sizes.keys()):
        log.warning(f"{len(absent)} ids of the list are not in the labels, such as {absent[:5]}.")
    large = {label for label, size in sizes.items() if size >= min_size}
    return large if ids is None else large & set(ids)


@dataclass(frozen=True)
class Partitioner:
    """Works block by block: memory follows the block and the number of objects."""

    labels: Reader
    region: Box
    radius: Vec3
    thresholds: Sequence[float]
    objects: Collection[int]  # all other ids count as background
    spheres: Sequence[Sphere] = ()
    forbidden: Callable[[Box, np.ndarray], np.ndarray] | None = None  # given a box and its labels

    def blocks(self, threads: int = 1, block: Vec3 = BLOCK) -> Iterator[tuple[Box, np.ndarray]]:
        """The classes of everything inside the border."""
        window = int(np.prod([2 * r + 1 for r in self.radius]))
        shares = np.arange(window + 1) / window
        class_of_count = (1 + np.searchsorted(self.thresholds, shares, "right")).astype(np.uint8)
        with ThreadPoolExecutor(threads) as pool:
            for box in self.region.shrink(self.radius).blocks(block):
                yield box, self._classify(box, class_of_count, pool)

    def _classify(
        self, box: Box, class_of_count: np.ndarray, pool: ThreadPoolExecutor
    ) -> np.ndarray:
        context = box.grow(self.radius)
        labels = self.labels(context)
        numbers, ids = _renumber(labels)
        radius = np.array(self.radius)
        bounds = _bounding_boxes(numbers, len(ids))
        classes = np.zeros(box.shape, np.uint8)

        def classify(number: int) -> None:  # objects share no voxel, so threads need no lock
            _classify_object(numbers, number, bounds[number], radius, class_of_count, classes)

        list(pool.map(classify, [n for n, label in enumerate(ids) if label in self.objects]))
        if self.forbidden:
            classes[self.forbidden(box, labels[box.slices_in(context)])] = NEVER
        for sphere in self.spheres:
            reach = 2 * int(sphere.radius) + 1
            near = Box.around(sphere.center, (reach, reach, reach)) & box
            z, y, x = (
                axis - c for axis, c in zip(np.ogrid[near.slices], sphere.center, strict=True)
            )
            classes[near.slices_in(box)][z**2 + y**2 + x**2 <= sphere.radius**2] = NEVER
        return classes


def _renumber(labels: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Small numbers in place of the ids, and the id of each number. 0 stays 0."""
    # Viewed as unsigned, all eight integer types take one path and no id is rounded.
    unsigned = np.ascontiguousarray(labels).view(f"u{labels.itemsize}")
    numbers, number_of = fastremap.renumber(unsigned, preserve_zero=True)
    used = np.array(list(number_of.values()), np.int64)
    ids = np.zeros(used.max(initial=0) + 1, unsigned.dtype)
    ids[used] = np.array(list(number_of), unsigned.dtype)
    compact = np.uint16 if len(ids) <= 1 << 16 else np.uint32  # two kernels to compile, not four
    return numbers.astype(compact, order="C", copy=False), ids.view(labels.dtype).tolist()


@numba.njit(cache=True, nogil=True)
def _count(numbers: np.ndarray, length: int) -> np.ndarray:
    counts = np.zeros(length, np.int64)
    for number in numbers.ravel():
        counts[number] += 1
    return counts


@numba.njit(cache=True, nogil=True)
def _bounding_boxes(numbers: np.ndarray, length: int) -> np.ndarray:
    """(length, 2, 3): the start and stop of each object."""
    bounds = np.zeros((length, 2, 3), np.int64)
    bounds[:, 0] = max(numbers.shape)
    depth, height, width = numbers.shape
    for z in range(depth):
        for y in range(height):
            row, x = numbers[z, y], 0
            while x < width:
                number, first = row[x], x
                while x < width and row[x] == number:
                    x += 1
                for axis, (start, stop) in enumerate(((z, z + 1), (y, y + 1), (first, x))):
                    bounds[number, 0, axis] = min(bounds[number, 0, axis], start)
                    bounds[number, 1, axis] = max(bounds[number, 1, axis], stop)
    return bounds


@numba.njit(cache=True, nogil=True)
def _classify_object(
    numbers: np.ndarray,
    number: int,
    bounds: np.ndarray,
    radius: np.ndarray,
    class_of_count: np.ndarray,
    classes: np.ndarray,
) -> None:
    """Running sums along z, y and x inside the object's bounding box.

    `classes` is `numbers` without a border of `radius`.
    """
    (z0, y0, x0), (z1, y1, x1), (rz, ry, rx) = bounds[0], bounds[1], radius
    width = x1 - x0
    plane = np.zeros((y1 - y0, width), np.int32)  # the object's voxels in the z window
    row = np.zeros(width, np.int32)  # in the z and y windows
    prefix = np.zeros(width + 1, np.int32)
    for z in range(z0 - rz, min(z1, rz + classes.shape[0])):
        for section, sign in ((z + rz, 1), (z - rz - 1, -1)):
            if z0 <= section < z1:
                for y in range(y0, y1):
                    source, sums = numbers[section, y, x0:x1], plane[y - y0]
                    for x in range(width):
                        sums[x] += sign * (source[x] == number)
        if z < max(z0, rz):
            continue
        row[:] = 0
        for y in range(y0 - ry, min(y1, ry + classes.shape[1])):
            for line, sign in ((y + ry, 1), (y - ry - 1, -1)):
                if y0 <= line < y1:
                    sums = plane[line - y0]
                    for x in range(width):
                        row[x] += sign * sums[x]
            if y < max(y0, ry):
                continue
            summed = False
            for x in range(max(x0, rx), min(x1, rx + classes.shape[2])):
                if numbers[z, y, x] != number:
                    continue
                if not summed:  # most rows of a bounding box miss the object
                    for i in range(width):
                        prefix[i + 1] = prefix[i] + row[i]
                    summed = True
                count = prefix[min(x + rx + 1 - x0, width)] - prefix[max(x - rx - x0, 0)]
                classes[z - rz, y - ry, x - rx] = class_of_count[count]
