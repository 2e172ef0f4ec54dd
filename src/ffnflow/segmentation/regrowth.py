"""Whether two of an FFN's segments are one object: erase both, and grow again from each."""

from collections.abc import Iterable

import edt
import numpy as np

from ffnflow.geometry import Box, Vec3, VoxelSize, add, half, negate, vec3
from ffnflow.segmentation.filling import fill
from ffnflow.segmentation.flooding import Flood


def closest_approaches(
    segments: np.ndarray, voxel_size: VoxelSize, reach: float, axes: Iterable[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The (n, 2) pairs with nothing between them and a gap within `reach` nm, and (n, 3) places."""
    nearest, distance = fill(segments, voxel_size)
    whole, found = Box.of_shape(segments.shape), []
    for axis in axes:
        step = vec3(np.eye(3)[axis])
        here = (whole & whole.shift(negate(step))).slices
        there = (whole & whole.shift(step)).slices
        gap = distance[here] + distance[there]
        meet = (nearest[here] != nearest[there]) & (gap <= reach)
        ends = np.sort([nearest[here][meet], nearest[there][meet]], axis=0)
        found.append((ends.T, gap[meet], np.argwhere(meet)))
    ends, gaps, places = map(np.concatenate, zip(*found, strict=True))
    keys = ends[:, 0].astype(np.int64) << 32 | ends[:, 1]
    _, first, pair = np.unique(keys, return_index=True, return_inverse=True)
    least = np.full(len(first), np.inf)
    np.minimum.at(least, pair, gaps)
    # Segments that touch are equally close over a whole face. Its middle shows them best.
    closest = gaps == least[pair]
    pair, places = pair[closest], places[closest]
    middles = np.column_stack([np.bincount(pair, axis) / np.bincount(pair) for axis in places.T])
    order = np.lexsort((np.square(places - middles[pair]).sum(axis=1), pair))
    return ends[first], places[order[np.unique(pair[order], return_index=True)[1]]]


def agreement(
    flood: Flood, owners: np.ndarray, pair: Iterable[int], box: Box, voxel_size: VoxelSize
) -> tuple[float, int]:
    """The IoU of the two growths in `box`, or 0 if they fail a check; and the passes spent."""
    settings, local = flood.settings, owners[box.slices]
    # The smaller is the cheaper to grow, and most pairs fail with the first growth.
    parts = sorted((local == segment for segment in pair), key=np.count_nonzero)
    saved, masks, is_steady, passes = local.copy(), [], False, 0
    local[parts[0] | parts[1]] = 0
    for part in parts:
        seed = _deepest(part, flood.geometry.fov, voxel_size)
        if seed is None:
            break
        growth = flood.grow(add(seed, box.start), owners, box)
        passes += growth.passes
        mask = np.zeros(box.shape, bool)
        mask[growth.box.slices_in(box)] = growth.mask
        if any(mask[one].sum() <= settings.min_recovered * one.sum() for one in parts):
            break
        masks.append(mask)
        is_steady |= growth.deleted < settings.max_deleted * mask.sum()
    local[...] = saved
    if len(masks) < 2 or not is_steady:
        return 0.0, passes
    return float((masks[0] & masks[1]).sum() / (masks[0] | masks[1]).sum()), passes


def _deepest(part: np.ndarray, fov: Vec3, voxel_size: VoxelSize) -> Vec3 | None:
    """The voxel farthest from the part's surface, among those at which the FOV fits."""
    centers = Box.of_shape(part.shape).shrink(half(fov))
    if not part[centers.slices].any():
        return None
    depth = edt.edt(part, anisotropy=voxel_size)[centers.slices]
    return add(vec3(map(int, np.unravel_index(depth.argmax(), depth.shape))), centers.start)
