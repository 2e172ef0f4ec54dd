"""`ffnflow score`: compares a segmentation with labels or skeletons, block by block."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from ffnflow.errors import UserError
from ffnflow.geometry import Box, Vec3, negate, show, vec3
from ffnflow.log import warn
from ffnflow.metrics.overlaps import Overlaps, segmentation_scores
from ffnflow.metrics.skeletons import count_edges, skeleton_scores
from ffnflow.segmentation.filling import NearestSegment
from ffnflow.settings.volumes import SkeletonSource
from ffnflow.volumes.labelled import check_labels
from ffnflow.volumes.skeletons import Frame, read_skeletons
from ffnflow.volumes.volume import Volume, open_volume

Unsegmented = Literal["fill", "exclude", "segment"]

_BLOCK = (128, 128, 128)
_KEYS = ("voi_split", "voi_merge", "adapted_rand_error", "coverage")


def score(
    truth_path: str, path: str, unsegmented: Unsegmented, block: Vec3 = _BLOCK
) -> dict[str, float]:
    truth, segmentation = (check_labels(open_volume(one)) for one in (truth_path, path))
    shift = _place(segmentation, truth)
    region = truth.box & segmentation.box.shift(shift)
    if region != truth.box:
        warn(f"{path} covers only {region} of the truth, and is scored there.")

    def read(box: Box) -> np.ndarray:
        return segmentation.read(box.shift(negate(shift)))

    size = truth.voxel_size or segmentation.voxel_size or (1, 1, 1)
    nearest = NearestSegment(read, segmentation.box.shift(shift), block, size)
    plain = Overlaps.total(Overlaps.of(truth.read(box), read(box)) for box in region.blocks(block))
    if not len(plain.voxels):
        raise UserError(f"{truth_path} holds only 0 in {region}, so there is nothing to score.")

    def filled() -> Iterator[Overlaps]:
        yield plain.segmented()
        for box in region.blocks(block):
            labels = truth.read(box)
            missing = (labels != 0) & (read(box) == 0)
            if missing.any():
                yield Overlaps.of(labels[missing], nearest(np.argwhere(missing) + box.start))

    coverage, table = segmentation_scores(plain.counts())["coverage"], plain
    if not coverage:  # leaving every voxel out would make it look perfect
        warn(f"{path} is empty, and is scored as one segment.")
    elif coverage < 1 and unsegmented != "segment":
        table = Overlaps.total(filled()) if unsegmented == "fill" else plain.segmented()
    scores = segmentation_scores(table.counts()) | {"coverage": coverage}
    return {key: scores[key] for key in _KEYS}


def score_skeletons(source: SkeletonSource, path: str, block: Vec3 = _BLOCK) -> dict[str, float]:
    segmentation = check_labels(open_volume(path))
    size, attributes = segmentation.voxel_size, segmentation.attributes
    # One of our own segmentations may cover only a box of the image that was traced.
    origin = vec3(attributes.get("image_origin", (0, 0, 0)))
    z, y, x = np.subtract(segmentation.offset_nm or 0, np.multiply(origin, size or 0))
    frame = Frame(Box.of_shape(attributes.get("image_shape", segmentation.shape)), size, (z, y, x))
    skeletons = read_skeletons(source, frame, segmentation.box.shift(origin))
    voxels, segments = skeletons.voxels, np.zeros(len(skeletons.owners), segmentation.dtype)
    corners, which = np.unique(voxels // block * block, axis=0, return_inverse=True)
    by_block = np.split(np.argsort(which), np.cumsum(np.bincount(which))[:-1])
    for corner, nodes in zip(corners, by_block, strict=True):
        box = Box.of_shape(block).shift(vec3(corner)) & segmentation.box
        segments[nodes] = segmentation.read(box)[tuple((voxels[nodes] - corner).T)]
    if not size:
        warn(f"{path} states no voxel size, so lengths are in voxels.")
    return skeleton_scores(count_edges(skeletons, segments, size or (1, 1, 1)))


def _place(segmentation: Volume, truth: Volume) -> Vec3:
    """Where the segmentation starts, in the truth's voxels."""
    ours, theirs = segmentation.voxel_size, truth.voxel_size
    has_same_shape = segmentation.shape == truth.shape
    if ours and theirs and not has_same_shape and not np.allclose(ours, theirs, rtol=1e-3):
        raise UserError(
            f"The voxels of {segmentation.reference} measure {show(ours)} nm, and those of "
            f"{truth.reference} {show(theirs)} nm. Score at one scale."
        )
    offsets = segmentation.offset_nm, truth.offset_nm
    if np.array_equal(segmentation.attributes.get("image_shape", ()), truth.shape):
        return vec3(segmentation.attributes["image_origin"])
    if has_same_shape and None in offsets:
        return 0, 0, 0
    smaller = truth if segmentation.box.voxels > truth.box.voxels else segmentation
    size = ours or theirs
    if size and smaller.offset_nm is not None:
        shift = vec3(np.round(np.subtract(offsets[0] or 0, offsets[1] or 0) / size))
        if (truth.box & segmentation.box.shift(shift)).voxels:
            return shift
    raise UserError(
        f"{truth.reference} is {show(truth.shape)} and {segmentation.reference} is "
        f"{show(segmentation.shape)}. They need one shape, or the smaller needs `resolution` and "
        "`offset` attributes (nm) that place it in the other."
    )
