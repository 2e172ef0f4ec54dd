"""Where an example lies. `centers` are those that fit, and `output` counts from a centre."""

import numpy as np

from ffnflow.geometry import Box, Vec3, vec3
from ffnflow.volumes.volume import Reader


def center_that_holds(place: Vec3, centers: Box, output: Box, rng: np.random.Generator) -> Vec3:
    return _nearest_of(centers, place - rng.integers(output.start, output.stop))


def center_among_boundaries(
    labels: Reader, centers: Box, output: Box, most: int, rng: np.random.Generator
) -> Vec3:
    """The richest in boundaries of up to `most` places. Thin neurites have the most to teach.

    Some examples get a single candidate, so that the inside of a cell body is still seen.
    """
    if most == 1:
        return vec3(rng.integers(centers.start, centers.stop))
    # Few examples reach the faces of a small volume, unless some are pushed against them.
    wider = centers.grow(vec3(size // 4 for size in output.shape))
    drawn = rng.integers(wider.start, wider.stop, (rng.integers(most) + 1, 3))
    candidates = (_nearest_of(centers, point) for point in drawn)
    return max(candidates, key=lambda center: _boundaries_in(labels(output.shift(center))))


def _boundaries_in(labels: np.ndarray) -> int:
    sample = labels[::2, ::2, ::2]
    return int(np.count_nonzero(sample[:, 1:, 1:] != sample[:, :-1, :-1]))


def _nearest_of(box: Box, point: np.ndarray) -> Vec3:
    return vec3(np.clip(point, box.start, np.subtract(box.stop, 1)))
