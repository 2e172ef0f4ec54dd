"""Slices through a finished patch, for TensorBoard and the report."""

import numpy as np
from scipy.special import expit

from ffnflow.artifacts.documents import Arrays

_PLANES = {"xy": 0, "xz": 1, "yz": 2}


def centre_slices(
    image: np.ndarray, inside: np.ndarray, known: np.ndarray, logits: np.ndarray
) -> Arrays:
    pictures = {}
    for plane, axis in _PLANES.items():
        cut = (slice(None),) * axis + (image.shape[axis] // 2,)
        grey = image[cut] / 6 + 0.5  # ±3 standard deviations
        truth = np.where(known[cut], inside[cut], 0.5)
        panels = np.stack([grey, truth, expit(logits[cut])])
        pictures[plane] = (255 * panels.clip(0, 1)).astype(np.uint8)
    return pictures
