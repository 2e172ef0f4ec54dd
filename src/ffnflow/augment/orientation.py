"""Swaps and mirrors of axes."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ffnflow.geometry import Vec3, vec3
from ffnflow.settings.training import Augment


def axis_orders(axes: Sequence[int], kinds: Sequence[Hashable]) -> list[Vec3]:
    """Every order of z,y,x that moves only `axes`, and each only to a place of its own kind."""
    return [
        vec3(order)
        for order in itertools.permutations(range(3))
        if all(
            old == new or (old in axes and kinds[old] == kinds[new])
            for new, old in enumerate(order)
        )
    ]


@dataclass(frozen=True)
class Orientation:
    order: Vec3 = (0, 1, 2)
    mirrored: tuple[int, ...] = ()

    @staticmethod
    def draw(
        rng: np.random.Generator, augment: Augment, kinds: Sequence[Hashable]
    ) -> "Orientation":
        orders = axis_orders(range(3) if augment.permute is None else augment.permute, kinds)
        order = orders[int(rng.integers(len(orders)))]
        return Orientation(order, tuple(axis for axis in augment.reflect if rng.random() < 0.5))

    def __call__(self, array: np.ndarray) -> np.ndarray:
        """A view of a z,y,x array, which may have channels after those axes."""
        return np.flip(array.transpose(*self.order, *range(3, array.ndim)), self.mirrored)
