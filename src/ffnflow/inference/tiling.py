"""Applies a network with outputs for each voxel to a volume of any size, one tile at a time."""

from collections.abc import Callable

import numpy as np

from ffnflow.geometry import Box, Tiles, Vec3, Window, round_up, vec3
from ffnflow.settings.dense import DenseNetwork
from ffnflow.settings.segmentation import TileSettings
from ffnflow.volumes.volume import Reader

Function = Callable[[np.ndarray], np.ndarray]  # (n, *window.input, c) to (n, *window.output, …)

_LEAST_TILE: Vec3 = (16, 1, 1)  # a tile becomes a file, and single sections would make millions


def tiles_for(model: DenseNetwork, settings: TileSettings, box: Box) -> tuple[Window, Tiles]:
    """One pass of the network, and tiles that are made of whole passes."""
    tile = vec3(map(min, settings.tile or model.usual_tile, box.shape))
    window = model.window(tile, settings.context)
    if not settings.tile:
        tile = vec3(map(max, tile, map(min, _LEAST_TILE, box.shape)))
    return window, Tiles(box, round_up(tile, window.output))


def predict_tile(function: Function, window: Window, read: Reader, wanted: Box) -> np.ndarray:
    """The outputs for `wanted`. `read` has to continue the image beyond its border."""
    covered = Box.of_shape(round_up(wanted.shape, window.output)).shift(wanted.start)
    context = window.input_for(covered)
    image, boxes, result = read(context), list(covered.blocks(window.output)), None
    for first in range(0, len(boxes), window.batch_size):
        batch = boxes[first : first + window.batch_size]
        outputs = function(np.stack([image[window.input_for(b).slices_in(context)] for b in batch]))
        if result is None:
            result = np.empty((*covered.shape, *outputs.shape[4:]), outputs.dtype)
        for box, output in zip(batch, outputs, strict=True):
            result[box.slices_in(covered)] = output
    assert result is not None
    return result[wanted.slices_in(covered)]
