"""Applies a function of arrays to a volume of any size, one tile at a time."""

from collections.abc import Callable

import numpy as np

from ffnflow.geometry import Box, Window, round_up
from ffnflow.volumes.volume import Reader, read_mirrored

Function = Callable[[np.ndarray], np.ndarray]  # (n, *window.input, c) to (n, *window.output, …)


def predict_tile(
    function: Function, window: Window, read: Reader, bounds: Box, wanted: Box
) -> np.ndarray:
    """The outputs for `wanted`, from an image that fills `bounds`."""
    covered = Box.of_shape(round_up(wanted.shape, window.output)).shift(wanted.start)
    context = window.input_for(covered)
    image = read_mirrored(read, bounds, context)
    boxes, step, result = list(covered.blocks(window.output)), window.batch_size, None
    for first in range(0, len(boxes), step):
        batch = boxes[first : first + step]
        outputs = function(np.stack([image[window.input_for(b).slices_in(context)] for b in batch]))
        if result is None:
            result = np.empty((*covered.shape, *outputs.shape[4:]), outputs.dtype)
        for box, output in zip(batch, outputs, strict=True):
            result[box.slices_in(covered)] = output
    assert result is not None
    return result[wanted.slices_in(covered)]
