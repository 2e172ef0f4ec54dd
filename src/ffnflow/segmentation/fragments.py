"""Fragments: small pieces that cover all tissue, and seldom cross a true boundary.

Affinities are float32 (z, y, x, offsets).
"""

from collections.abc import Sequence

import fastremap
import mwatershed
import numpy as np
from scipy import ndimage
from skimage.segmentation import watershed

from ffnflow.geometry import Vec3, VoxelSize, has_thick_sections
from ffnflow.settings.affinity_networks import AffinityNetwork
from ffnflow.settings.segmentation import AgglomerationSettings

_REPULSION_STRIDE = (1, 2, 2)  # every fourth repulsive edge is enough, as in Wolf et al. 2018


def fragments_of(
    affinities: np.ndarray,
    tissue: np.ndarray,
    model: AffinityNetwork,
    settings: AgglomerationSettings,
    voxel_size: VoxelSize,
) -> tuple[np.ndarray, np.ndarray]:
    """The fragments and the nearest affinities, from the channels that the method needs."""
    nearest, seeds = affinities, None
    if settings.method == "mutex":
        nearest = affinities[..., model.shortest]
        seeds = mutex_segments(affinities, model.offsets, model.shortest)
    per_section = settings.per_section
    if per_section is None:
        per_section = has_thick_sections(voxel_size)
    per_section |= not model.spans_sections
    found = find_fragments(nearest, voxel_size, per_section, settings.seed_radius, seeds, tissue)
    return found, nearest


def mutex_segments(
    affinities: np.ndarray, offsets: Sequence[Vec3], nearest: Sequence[int]
) -> np.ndarray:
    """The `nearest` offsets attract by their affinity, and longer ones repel by 1 − theirs."""
    fits = [i for i, o in enumerate(offsets) if (np.abs(o) < affinities.shape[:3]).all()]
    used = [i for i in fits if i in nearest or sum(map(abs, offsets[i])) > 1]
    weights = np.stack([affinities[..., i].astype(np.float64) for i in used])
    weights[[i not in nearest for i in used]] -= 1
    # Where the stride skips a repulsion, weak attractions would join objects across their boundary.
    weights[(weights > 0) & (weights < 0.5)] = 0
    strides = [(1, 1, 1) if i in nearest else _REPULSION_STRIDE for i in used]
    return mwatershed.agglom(weights, [offsets[i] for i in used], strides=strides)


def find_fragments(
    nearest: np.ndarray,
    voxel_size: VoxelSize,
    per_section: bool,
    seed_radius: int,
    seeds: np.ndarray | None = None,
    tissue: np.ndarray | None = None,
) -> np.ndarray:
    """uint32 ids from 1, and 0 outside any `tissue`.

    `seeds` take the place of the maxima of the distance to a boundary.
    """
    mean = (nearest[..., -2:] if per_section else nearest).mean(axis=-1)  # y and x come last
    fragments, count = np.empty(mean.shape, np.uint32), 0
    tissue = np.ones(mean.shape, bool) if tissue is None else tissue
    sizes = voxel_size[1:] if per_section else voxel_size
    spacing = np.array(sizes) / min(sizes)
    span = 2 * np.maximum(np.round(seed_radius / spacing), 1).astype(int) + 1
    for part in range(len(mean)) if per_section else [slice(None)]:
        inside = mean[part] > 0.5
        distance = np.zeros(inside.shape)
        if not inside.all():  # else there is nothing to be distant from
            distance = ndimage.distance_transform_edt(inside, spacing)
        if seeds is None:
            peaks = inside & (ndimage.maximum_filter(distance, span) == distance)
            markers, _ = ndimage.label(peaks, np.ones((3,) * peaks.ndim))
        else:
            markers = (seeds[part] * inside).astype(np.int64)
        # Within a boundary all distances are 0, and the affinity says which side comes first.
        flooded = watershed(-distance - mean[part], markers, mask=tissue[part])
        if (unreached := tissue[part] & (flooded == 0)).any():  # islands without a seed
            flooded[unreached] = ndimage.label(unreached)[0][unreached] + flooded.max()
        dense, _ = fastremap.renumber(flooded)
        fragments[part] = np.where(dense, dense.astype(np.uint32) + count, 0)
        count += int(dense.max())
    return fragments
