"""Rotation of every section about the middle of an example."""

import math

import numpy as np

from ffnflow.geometry import Vec3


class Rotation:
    """Cuts a turned window of `size` out of z,y,x arrays of `shape`, which must leave room."""

    def __init__(self, angle: float, shape: Vec3, size: Vec3) -> None:
        y, x = np.ogrid[: size[1], : size[2]]
        dy, dx = y - (size[1] - 1) / 2, x - (size[2] - 1) / 2
        cos, sin = math.cos(angle), math.sin(angle)
        self._y = (shape[1] - 1) / 2 + cos * dy - sin * dx
        self._x = (shape[2] - 1) / 2 + sin * dy + cos * dx

    def nearest(self, array: np.ndarray) -> np.ndarray:
        """By indexing, so that no label is rounded or mixed."""
        return array[:, np.rint(self._y).astype(int), np.rint(self._x).astype(int)]

    def linear(self, array: np.ndarray) -> np.ndarray:
        """For float32 with channels after z,y,x."""
        y, x = self._y.astype(int), self._x.astype(int)
        down, right = ((rest[..., None]).astype(np.float32) for rest in (self._y - y, self._x - x))
        below, beside = np.minimum(y + 1, array.shape[1] - 1), np.minimum(x + 1, array.shape[2] - 1)
        upper = (1 - right) * array[:, y, x] + right * array[:, y, beside]
        lower = (1 - right) * array[:, below, x] + right * array[:, below, beside]
        return (1 - down) * upper + down * lower
