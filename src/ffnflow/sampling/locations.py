"""Random places for examples that need no coordinate files."""

from collections.abc import Mapping, Sequence

import numpy as np

from ffnflow.geometry import Box, Vec3, vec3


def random_volume(rng: np.random.Generator, names: Sequence[str], odds: Mapping[str, float]) -> str:
    weights = np.array([odds.get(name, 1) for name in names], float)
    return names[rng.choice(len(names), p=weights / weights.sum())]


def random_voxel(rng: np.random.Generator, box: Box) -> Vec3:
    return vec3(rng.integers(box.start, box.stop))
