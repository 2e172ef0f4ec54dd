"""Applies a function of arrays to a volume of any size, one tile at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ffnflow.geometry import Box, Vec3, Window, add, round_up, vec3
from ffnflow.io.volumes import Reader, read_mirrored

Function = Callable[[np.ndarray], np.ndarray]  # (n, *window.input, c) to (n, *window.output, …)

_BATCH_VOXELS = 1 << 19  # small windows are batched up to this much input


@dataclass(frozen=True)
class Tiles:
    """Numbered tiles that cover a box, z slowest. The last on each axis may overhang it."""

    box: Box
    size: Vec3

    @property
    def counts(self) -> Vec3:
        return vec3(-(-n // size) for n, size in zip(self.box.shape, self.size, strict=True))

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __getitem__(self, index: int) -> Box:
        corner = vec3(np.multiply(np.unravel_index(index, self.counts), self.size))
        return Box.of_shape(self.size).shift(add(self.box.start, corner))


def windows_per_batch(window: Window) -> int:
    return max(_BATCH_VOXELS // math.prod(window.input), 1)


def predict_tile(
    function: Function, window: Window, read: Reader, bounds: Box, wanted: Box
) -> np.ndarray:
    """The outputs for `wanted`, from an image that fills `bounds`."""
    covered = Box.of_shape(round_up(wanted.shape, window.output)).shift(wanted.start)
    context = window.input_for(covered)
    image = read_mirrored(read, bounds, context)
    boxes, step, result = list(covered.blocks(window.output)), windows_per_batch(window), None
    for first in range(0, len(boxes), step):
        batch = boxes[first : first + step]
        outputs = function(np.stack([image[window.input_for(b).slices_in(context)] for b in batch]))
        if result is None:
            result = np.empty((*covered.shape, *outputs.shape[4:]), outputs.dtype)
        for box, output in zip(batch, outputs, strict=True):
            result[box.slices_in(covered)] = output
    assert result is not None
    return result[wanted.slices_in(covered)]
