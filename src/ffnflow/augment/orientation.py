"""Swaps and mirrors of axes."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ffnflow.geometry import Box, Vec3, vec3
from ffnflow.settings.augment import Augment


def axis_orders(axes: Sequence[int] | None, kinds: Sequence[Hashable]) -> list[Vec3]:
    """Every order of z,y,x that moves only `axes` (or any), each to a place of its own kind."""
    axes = range(3) if axes is None else axes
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
        orders = axis_orders(augment.permute, kinds)
        order = orders[int(rng.integers(len(orders)))]
        return Orientation(order, tuple(axis for axis in augment.reflect if rng.random() < 0.5))

    def source_size(self, size: Vec3) -> Vec3:
        """The shape that comes out as `size`."""
        return vec3(size[self.order.index(axis)] for axis in range(3))

    def source_box(self, box: Box, size: Vec3) -> Box:
        """Where this box of a result of `size` lay before."""
        start, stop = list(box.start), list(box.stop)
        for axis in self.mirrored:
            start[axis], stop[axis] = size[axis] - stop[axis], size[axis] - start[axis]
        return Box(self.source_size(vec3(start)), self.source_size(vec3(stop)))

    def __call__(self, array: np.ndarray) -> np.ndarray:
        """A view of a z,y,x array, which may have channels after those axes."""
        return np.flip(array.transpose(*self.order, *range(3, array.ndim)), self.mirrored)
