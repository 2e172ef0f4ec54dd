"""The partitions of a mask run: each voxel's own class, or whether it lies near the mask."""

from collections.abc import Sequence

import numpy as np

from ffnflow.artifacts.partitions import NEVER
from ffnflow.errors import UserError
from ffnflow.geometry import Box, Vec3
from ffnflow.log import warn
from ffnflow.volumes.labelled import LabelledVolume

FAR, NEAR = 0, 1


def read_classes(volume: LabelledVolume, box: Box, classes: int) -> np.ndarray:
    """uint8, with NEVER where the truth is unknown."""
    labels = volume.labels(box)
    known = volume.known(box, labels)
    wrong = known & ((labels < 0) | (labels >= classes))
    if wrong.any():
        at = np.unravel_index(wrong.argmax(), wrong.shape)
        raise UserError(
            f"{volume.source.labels} holds the label {labels[at]} at z,y,x "
            f"{np.add(at, box.start).tolist()}, but model.num_classes allows 0 to {classes - 1}. "
            "Raise it, or list the label in `ignore_ids`. A mask run needs classes, not object "
            "ids; `sampling.volumes` chooses its volumes."
        )
    return np.where(known, labels.astype(np.uint8), np.uint8(NEVER))


def count_classes(classes: np.ndarray) -> np.ndarray:
    """The voxels of all 256 classes. By section, because bincount copies its input to int64."""
    return sum((np.bincount(s.ravel(), minlength=256) for s in classes), np.zeros(256, np.int64))


def near_mask(classes: np.ndarray, radius: Vec3) -> np.ndarray:
    """NEAR within `radius` of a class above 0: a diamond in the plane, then a run along z."""
    from scipy import ndimage

    near = (classes != 0) & (classes != NEVER)
    for section in near:
        if section.any():
            section[:] = ndimage.distance_transform_cdt(~section, "taxicab") <= radius[1]
    near = ndimage.maximum_filter1d(near, 2 * radius[0] + 1, axis=0)
    return np.where(classes == NEVER, classes, near.astype(np.uint8))


def warn_of_absent_classes(counts: Sequence[np.ndarray]) -> None:
    """Each item counts the voxels of each class in a part of the training data."""
    voxels = np.sum(counts, axis=0)
    if not voxels[1:].any():
        raise UserError(
            "The training labels hold no class above 0, so there is nothing to learn. Check the "
            "labels' dataset and the box."
        )
    if absent := np.flatnonzero(voxels == 0).tolist():
        warn(f"the classes {absent} never occur in training, and cannot be learnt.")
