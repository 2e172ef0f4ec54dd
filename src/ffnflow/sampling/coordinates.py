"""Draws balanced, shuffled centres from partitions, with the same result on any number of ranks.

The ranks first count the classes of their blocks. That numbers the voxels of each class. Two
seeded permutations, evaluated for one index at a time, then say which draws a voxel is and where
each draw stands in the shuffled output. So a rank needs only its own blocks, and it sends each
drawn voxel straight to the rank that writes its shard. No rank holds all the centres.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numba
import numpy as np

from ffnflow.comm import Comm
from ffnflow.errors import UserError
from ffnflow.geometry import Box, Vec3, show
from ffnflow.io.partitions import BACKGROUND, NEVER, Partitions

SHARD_SIZE = 65_536
_BLOCK: Vec3 = (128, 128, 128)  # decides how voxels are numbered, and so the records
_ROUNDS = 6


@dataclass(frozen=True)
class Shard:
    index: int
    volumes: np.ndarray  # (n,), indices into the sources
    centers: np.ndarray  # (n, 3), in the label file's voxels


class Census:
    """The voxels that can be drawn, counted by class.

    `apart` keeps the sources apart: class c of source s is then class 256 s + c.
    """

    def __init__(
        self,
        sources: Sequence[Partitions],
        margin: Vec3,
        include_background: bool,
        comm: Comm,
        apart: bool = False,
    ) -> None:
        self._sources, self._comm = sources, comm
        self._blocks = [
            (index, block)
            for index, source in enumerate(sources)
            for block in (source.image_box.shrink(margin) & source.classes.box).blocks(_BLOCK)
        ]
        counts = np.zeros((len(self._blocks), 256), np.int64)
        for i in range(comm.rank, len(self._blocks), comm.size):
            counts[i] = np.bincount(self._read(i).ravel(), minlength=256)
        counts = comm.sum(counts)
        found = counts.sum(axis=0)
        counts[:, NEVER] = 0
        if not include_background:
            counts[:, BACKGROUND] = 0
        self._pools = np.array([index * apart for index, _ in self._blocks], int)
        self._first_numbers, sizes = np.empty_like(counts), []
        for pool in range(len(sources) if apart else 1):
            pooled = counts[self._pools == pool]
            self._first_numbers[self._pools == pool] = pooled.cumsum(axis=0) - pooled
            sizes.append(pooled.sum(axis=0))
        self.sizes = np.concatenate(sizes)
        if not self.sizes.any():
            raise UserError(_why_no_centres(sources, margin, found))

    def equal_quotas(self, cap: int | None) -> np.ndarray:
        """As many draws from each class as the largest holds, up to `cap`."""
        return np.where(self.sizes > 0, min(self.sizes.max(), cap or math.inf), 0).astype(np.int64)

    def quotas_for_total(self, total: int) -> np.ndarray:
        """`total` draws, spread over the classes as evenly as they divide."""
        classes = np.flatnonzero(self.sizes)
        quotas = np.zeros_like(self.sizes)
        quotas[classes] = np.diff(np.arange(len(classes) + 1) * total // len(classes))
        return quotas

    def draw(
        self, quotas: np.ndarray, rng: np.random.Generator, shard_size: int = SHARD_SIZE
    ) -> Iterator[Shard]:
        """Yield shards rank, rank + size, …. Every rank needs an equally seeded `rng`.

        A class smaller than its quota is repeated whole, then topped up without replacement.
        """
        comm, total = self._comm, int(quotas.sum())
        # One row for each class, then one for the shuffle.
        keys = rng.integers(0, 2**64, (len(quotas) + 1, _ROUNDS), np.uint64)
        starts = np.cumsum([0, *(source.classes.box.voxels for source in self._sources)])
        mine = range(comm.rank, math.ceil(total / shard_size), comm.size)
        voxels = np.empty(len(mine) * shard_size, np.int64)  # indices into all sources, end to end
        for first in range(0, len(self._blocks), comm.size):
            drawn = self._draw_block(first + comm.rank, quotas, keys, starts)
            for received in comm.alltoall(_split_by_rank(drawn, shard_size, comm.size)):
                _place(received, shard_size, comm.size, voxels)
        for held, index in enumerate(mine):
            count = min(shard_size, total - index * shard_size)
            yield Shard(index, *self._locate(voxels[held * shard_size :][:count], starts))

    def _read(self, block: int) -> np.ndarray:
        index, box = self._blocks[block]
        return np.ascontiguousarray(self._sources[index].classes.read(box))

    def _draw_block(
        self, block: int, quotas: np.ndarray, keys: np.ndarray, starts: np.ndarray
    ) -> np.ndarray:
        """(n, 2): the position in the output, and the voxel, of each draw from this block."""
        if block >= len(self._blocks):
            return np.empty((0, 2), np.int64)
        index, box = self._blocks[block]
        classes = self._read(block)
        base = 256 * self._pools[block]
        wanted = quotas[base : base + 256]
        repeats = -(-wanted // np.maximum(self.sizes[base : base + 256], 1))
        most = np.minimum(np.bincount(classes.ravel(), minlength=256) * repeats, wanted).sum()
        _, height, width = self._sources[index].classes.shape
        strides = np.array([height * width, width, 1])
        corner = starts[index] + strides @ box.start
        drawn = np.empty((most, 2), np.int64)
        numbers = self._first_numbers[block].copy()
        count = _draw(classes, base, corner, strides, numbers, self.sizes, quotas, keys, drawn)
        return drawn[:count]

    def _locate(self, voxels: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        volumes = np.searchsorted(starts, voxels, "right") - 1
        shapes = np.array([source.classes.shape for source in self._sources])[volumes]
        origins = np.array([source.origin for source in self._sources])[volumes]
        rows, x = np.divmod(voxels - starts[volumes], shapes[:, 2])
        z, y = np.divmod(rows, shapes[:, 1])
        return volumes, np.stack([z, y, x], axis=1) + origins


def _why_no_centres(sources: Sequence[Partitions], margin: Vec3, found: np.ndarray) -> str:
    start = f"No usable centre in {', '.join(repr(source.name) for source in sources)}:"
    if not found.any():
        shapes = ", ".join(show(source.classes.shape) for source in sources)
        needed = Box.of_shape((1, 1, 1)).grow(margin).shape
        return f"{start} a margin of {list(margin)} needs {show(needed)} voxels, not {shapes}."
    largest = max(source.classes.attributes.get("largest_object", 0) for source in sources)
    min_size = sources[0].classes.attributes.get("min_size", 0)
    if 0 < largest < min_size:
        return (
            f"{start} every object is below partitions.min_size ({min_size} voxels). The largest "
            f"has {largest}; set min_size to that or less."
        )
    return (
        f"{start} inside the margin, {found[BACKGROUND]} voxels are background, too small or not "
        f"in the id list, and {found[NEVER]} are excluded or on the border. Check the labels, "
        "`partitions`, `ignore_ids` and `exclude`."
    )


def _split_by_rank(drawn: np.ndarray, shard_size: int, ranks: int) -> list[np.ndarray]:
    if ranks == 1:
        return [drawn]
    writers = (drawn[:, 0] // shard_size % ranks).astype(np.min_scalar_type(ranks))
    ends = np.bincount(writers, minlength=ranks).cumsum()
    return np.split(drawn[np.argsort(writers, kind="stable")], ends[:-1])


@numba.njit(cache=True)
def _place(drawn: np.ndarray, shard_size: int, ranks: int, voxels: np.ndarray) -> None:
    for i in range(len(drawn)):
        shard, within = divmod(drawn[i, 0], shard_size)
        voxels[shard // ranks * shard_size + within] = drawn[i, 1]


@numba.njit(cache=True)
def permute(index: int, size: int, keys: np.ndarray) -> int:
    """A seeded permutation of range(size): a Feistel network on a square that just holds it."""
    side = int(math.sqrt(size)) + 1
    left, right = divmod(index, side)
    while True:
        for key in keys:
            mixed = (np.uint64(right) ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
            left += int(np.int64((mixed >> np.uint64(32)) * np.uint64(side) >> np.uint64(32)))
            left, right = right, left - side if left >= side else left
        if left * side + right < size:  # otherwise walk on along the cycle
            return left * side + right


@numba.njit(cache=True)
def _draw(
    classes: np.ndarray,
    base: int,
    corner: int,
    strides: np.ndarray,
    numbers: np.ndarray,
    sizes: np.ndarray,
    quotas: np.ndarray,
    keys: np.ndarray,
    drawn: np.ndarray,
) -> int:
    total, first_draws = quotas.sum(), quotas.cumsum() - quotas
    count = 0
    for z, y, x in np.ndindex(classes.shape):
        c = base + classes[z, y, x]
        if quotas[c] == 0:
            continue
        for draw in range(permute(numbers[c - base], sizes[c], keys[c]), quotas[c], sizes[c]):
            drawn[count, 0] = permute(first_draws[c] + draw, total, keys[-1])
            drawn[count, 1] = corner + z * strides[0] + y * strides[1] + x
            count += 1
        numbers[c - base] += 1
    return count
