"""Where an FFN's field of view goes within one example. Offsets count from the canvas's centre."""

import itertools
from collections import deque
from collections.abc import Iterable

import numpy as np

from ffnflow.geometry import Box, Vec3, add, half, negate, vec3
from ffnflow.settings.ffn import FfnGeometry


def grid_offsets(geometry: FfnGeometry, rng: np.random.Generator | None = None) -> list[Vec3]:
    """The centre, then each shell of the grid around it: x slowest and z fastest, or shuffled."""
    moves = range(-geometry.moves, geometry.moves + 1)
    steps_xyz = itertools.product(*(moves if delta else [0] for delta in geometry.deltas[::-1]))
    steps = [step_xyz[::-1] for step_xyz in steps_xyz]
    if rng:
        rng.shuffle(steps)
    steps.sort(key=lambda step: max(map(abs, step)))
    dz, dy, dx = geometry.deltas
    return [(z * dz, y * dy, x * dx) for z, y, x in steps]


def best_of_faces(canvas: np.ndarray, center: Vec3, deltas: Vec3, threshold: float) -> list[Vec3]:
    """The best voxel of each face of the box ±deltas, if it reaches `threshold`. Best first."""
    box = Box.around(center, (1, 1, 1)).grow(deltas)
    found = []
    for axis, side in itertools.product(range(3), (-1, 1)):
        if deltas[axis] == 0:
            continue
        start, stop = list(box.start), list(box.stop)
        start[axis] = center[axis] + side * deltas[axis]
        stop[axis] = start[axis] + 1
        face = canvas[Box(vec3(start), vec3(stop)).slices]
        best = vec3(map(int, np.unravel_index(face.argmax(), face.shape)))
        if face[best] >= threshold:
            found.append((face[best], add(vec3(start), best)))
    return [position for _, position in sorted(found, key=lambda item: -item[0])]


class Walk:
    """The `fixed` policy: a given list of offsets, less those that the object has not reached.

    `offset` is where the next pass goes. The two lists are a walk's whole state.
    """

    def __init__(
        self,
        geometry: FfnGeometry,
        threshold: float,
        waiting: Iterable[Vec3],
        visited: Iterable[Vec3] = (),
    ) -> None:
        self.geometry, self.threshold = geometry, threshold
        self.waiting, self.visited = deque(waiting), list(visited)

    @property
    def offset(self) -> Vec3:
        return self.waiting[0]

    def advance(self, canvas: np.ndarray) -> bool:
        """After a pass at `offset`, move on. False if there is nowhere to go."""
        center = half(vec3(canvas.shape))
        self.visited.append(self.waiting.popleft())
        self.waiting.extend(self._discover(canvas, center))
        while self.waiting and not self._allows(self.offset, canvas[add(center, self.offset)]):
            self.waiting.popleft()
        return bool(self.waiting)

    def _discover(self, canvas: np.ndarray, center: Vec3) -> list[Vec3]:
        return []

    def _allows(self, offset: Vec3, logit: float) -> bool:
        return logit >= self.threshold


class FaceWalk(Walk):
    """The `max_pred_moves` policy: breadth-first through the best voxel of each face."""

    def _discover(self, canvas: np.ndarray, center: Vec3) -> list[Vec3]:
        here = add(center, self.visited[-1])
        faces = best_of_faces(canvas, here, self.geometry.deltas, self.threshold)
        return [add(position, negate(center)) for position in faces]

    def _allows(self, offset: Vec3, logit: float) -> bool:
        inside = all(abs(n) <= most for n, most in zip(offset, self.geometry.reach, strict=True))
        return inside and self._cell(offset) not in map(self._cell, self.visited)

    def _cell(self, offset: Vec3) -> Vec3:
        return vec3(n // max(d, 1) for n, d in zip(offset, self.geometry.deltas, strict=True))
