"""Which fragments touch, and the affinities between them."""

from collections.abc import Sequence

import numba
import numpy as np

from ffnflow.artifacts.segmentations import Edges
from ffnflow.geometry import Vec3

BIN_BOUNDS = (0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95)
_BINS = len(BIN_BOUNDS) + 1


def contacts(
    fragments: np.ndarray,
    nearest: np.ndarray,
    offsets: Sequence[Vec3],
    with_histograms: bool = False,
) -> Edges:
    """The edges between touching fragments, other than 0. `nearest` is (z, y, x, offsets)."""
    fragments, steps = np.ascontiguousarray(fragments, np.uint32), np.array(offsets, np.int64)
    keys, counts = _count_pairs(fragments, steps)
    order = np.argsort(keys)
    keys, counts = keys[order], counts[order]
    sums, places = np.zeros(len(keys)), np.empty((len(keys), 3), np.int32)
    histograms = np.zeros((len(keys), 2 * _BINS), np.uint32)
    _add_pairs(fragments, nearest, steps, keys, counts // 2, sums, places, histograms)
    ends = np.column_stack([keys >> 32, keys & 0xFFFFFFFF]).astype(np.uint64)
    return Edges(ends, sums, counts, places, histograms if with_histograms else None)


@numba.njit(cache=True, nogil=True)
def _key(a: int, b: int) -> np.int64:
    """0 unless the two are different fragments."""
    low, high = np.int64(min(a, b)), np.int64(max(a, b))
    return low << 32 | high if 0 < low < high else np.int64(0)


@numba.njit(cache=True, nogil=True)
def _with_partner(size: int, offset: int) -> range:
    return range(max(-offset, 0), size - max(offset, 0))


@numba.njit(cache=True, nogil=True)
def _count_pairs(fragments: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The key of each edge, and its pairs of voxels."""
    depth, height, width = fragments.shape
    counts, last, run = {np.int64(0): 0}, np.int64(0), 0  # a run of one key costs one look-up
    for dz, dy, dx in offsets:
        for z in _with_partner(depth, dz):
            for y in _with_partner(height, dy):
                here, there = fragments[z, y], fragments[z + dz, y + dy]
                for x in _with_partner(width, dx):
                    key = _key(here[x], there[x + dx])
                    if key and key != last:
                        counts[last] = counts.get(last, 0) + run
                        last, run = key, 0
                    run += int(key != 0)
    counts[last] = counts.get(last, 0) + run
    return np.array(list(counts.keys()))[1:], np.array(list(counts.values()))[1:]


@numba.njit(cache=True, nogil=True)
def _add_pairs(
    fragments: np.ndarray,
    nearest: np.ndarray,
    offsets: np.ndarray,
    keys: np.ndarray,
    before_middle: np.ndarray,
    sums: np.ndarray,
    places: np.ndarray,
    histograms: np.ndarray,
) -> None:
    """Fills the last three, as `pooled` would."""
    depth, height, width = fragments.shape
    edge_of, last, edge = {key: edge for edge, key in enumerate(keys)}, np.int64(0), 0
    for channel, (dz, dy, dx) in enumerate(offsets):
        for z in _with_partner(depth, dz):
            for y in _with_partner(height, dy):
                here, there = fragments[z, y], fragments[z + dz, y + dy]
                for x in _with_partner(width, dx):
                    key = _key(here[x], there[x + dx])
                    if not key:
                        continue
                    if key != last:
                        last, edge = key, edge_of[key]
                    affinity, column = nearest[z, y, x, channel], 0 if dz else _BINS
                    for bound in BIN_BOUNDS:
                        column += affinity > bound
                    histograms[edge, column] += 1
                    sums[edge] += affinity
                    if before_middle[edge] == 0:
                        places[edge] = z, y, x
                    before_middle[edge] -= 1


def pair_keys(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """One int64 for each pair of ids below 2³¹, whichever comes first."""
    return np.minimum(a, b).astype(np.int64) << 32 | np.maximum(a, b).astype(np.int64)


def bins_of(affinities: np.ndarray, along_z: bool) -> np.ndarray:
    """An edge has two histograms: of its pairs along z, and then of those in the plane."""
    return np.searchsorted(BIN_BOUNDS, affinities).astype(np.uint8) + (0 if along_z else _BINS)


def pooled(
    a: np.ndarray,
    b: np.ndarray,
    values: np.ndarray,
    places: np.ndarray,
    bins: np.ndarray | None = None,
) -> Edges:
    """An edge for each pair of ids that these voxels have, placed at the middle one of them."""
    keys = pair_keys(a, b).view(np.uint64)
    order = np.argsort(keys, kind="stable")
    pairs, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    sums = np.add.reduceat(values[order], starts, dtype=float)
    ends = np.column_stack([pairs >> 32, pairs & 0xFFFFFFFF])
    edges = Edges(ends, sums, counts, places[order[starts + counts // 2]])
    if bins is None:
        return edges
    cells = np.arange(len(pairs)).repeat(counts) * 2 * _BINS + bins[order]
    histograms = np.bincount(cells, minlength=len(pairs) * 2 * _BINS).reshape(-1, 2 * _BINS)
    return edges._replace(histograms=histograms.astype(np.uint32))
