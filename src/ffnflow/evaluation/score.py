"""`ffnflow score`: compares a segmentation with labels or skeletons, block by block."""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import fastremap
import numpy as np

from ffnflow.errors import UserError
from ffnflow.geometry import Box, Vec3, add, negate, show, vec3
from ffnflow.log import warn
from ffnflow.metrics.overlaps import Overlaps, segmentation_scores
from ffnflow.metrics.reach import FarSegments, Reach
from ffnflow.metrics.skeletons import count_edges, skeleton_scores
from ffnflow.segmentation.filling import NearestSegment
from ffnflow.settings.volumes import SkeletonSource
from ffnflow.volumes.ids import without_reserved
from ffnflow.volumes.labelled import check_labels
from ffnflow.volumes.pairing import start_in
from ffnflow.volumes.skeletons import Frame, read_skeletons
from ffnflow.volumes.volume import Volume, open_volume

Unsegmented = Literal["fill", "exclude", "segment"]

_BLOCK = (128, 128, 128)
_KEYS = ("voi_split", "voi_merge", "adapted_rand_error", "coverage")


def score(
    truth_path: str, path: str, unsegmented: Unsegmented, block: Vec3 = _BLOCK
) -> dict[str, float]:
    truth, segmentation = _open_ids(truth_path), _open_ids(path)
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
        raise UserError(f"{truth_path} has no label in {region}, so there is nothing to score.")
    if plain.truth.min() == plain.truth.max():
        raise UserError(
            f"The only label of {truth_path} in {region} is {plain.truth[0]}, so one segment for "
            "everything would score perfectly. Give labels of several objects, or skeletons."
        )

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
    segmentation = _open_ids(path)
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
        warn(f"{path} states no voxel size, so a voxel counts as 1 nm.")
        size = 1, 1, 1
    reach = Reach(skeletons, segmentation.shape, size)
    far = _far_segments(segmentation, reach, segments, corners, block)
    return skeleton_scores(count_edges(skeletons, segments, size, far))


def _far_segments(
    segmentation: Volume, reach: Reach, at_nodes: np.ndarray, corners: np.ndarray, block: Vec3
) -> set[int]:
    """Follow the segments outwards from the blocks at `corners`, which hold the nodes.

    So the time follows the traced neurons, and not the volume.
    """
    far, waiting = FarSegments(reach, at_nodes), deque(map(vec3, corners))
    seen, steps = set(waiting), list(itertools.product(*((-n, 0, n) for n in block)))
    while waiting:
        box = Box.of_shape(block).shift(waiting.popleft()) & segmentation.box
        segments, lattice = segmentation.read(box), reach.lattice_in(box)
        far.add(lattice, segments[tuple((lattice - box.start).T)])
        if any(map(far.is_in_doubt, fastremap.unique(segments).tolist())):
            neighbours = (add(box.start, vec3(step)) for step in steps)
            new = [one for one in neighbours if one in segmentation.box and one not in seen]
            seen.update(new)
            waiting.extend(new)
    return far.found


def _open_ids(reference: str) -> Volume:
    """Unknown voxels read as 0: in the truth they do not count, and otherwise have no segment."""
    labels = check_labels(open_volume(reference))
    return replace(labels, read_slices=lambda at: without_reserved(labels.read(Box.of_slices(at))))


def _place(segmentation: Volume, truth: Volume) -> Vec3:
    """Where the segmentation starts, in the truth's voxels."""
    shift = start_in(segmentation, truth, None)
    if shift is None:
        raise UserError(
            f"{truth.reference} is {show(truth.shape)} and {segmentation.reference} is "
            f"{show(segmentation.shape)}. They need one shape, or the smaller needs `resolution` "
            "and `offset` attributes (nm) that place it in the other."
        )
    if not (truth.box & segmentation.box.shift(shift)).voxels:
        raise UserError(
            f"By their `offset` attributes, {segmentation.reference} lies at "
            f"{segmentation.box.shift(shift)} of {truth.reference}, which is {show(truth.shape)}. "
            "They share no voxel, so check the files and their offsets."
        )
    return shift
