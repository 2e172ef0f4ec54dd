"""A saved U-Net, or another dense network, applied to the tiles of one image."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from ffnflow.artifacts.documents import Arrays
from ffnflow.artifacts.models import DenseCard
from ffnflow.geometry import Box, Tiles, Vec3, round_up, vec3
from ffnflow.inference.tiling import predict_tile
from ffnflow.models import weights
from ffnflow.models.dense import build_networks
from ffnflow.settings.segmentation import TileSettings
from ffnflow.stages.image import Image

_LEAST_TILE: Vec3 = (16, 1, 1)  # a tile becomes a file, and single sections would make millions


class Predictor:
    """Maps a tile of `region` to the network's outputs, or to these `channels` of them."""

    def __init__(
        self,
        card: DenseCard,
        arrays: Arrays,
        image: Image,
        region: Box,
        settings: TileSettings,
        channels: Sequence[int] | None = None,
    ) -> None:
        self._image, model = image, card.model
        tile = vec3(map(min, settings.tile or model.usual_tile, region.shape))
        self._window = model.window(tile, settings.context)
        if not settings.tile:
            tile = vec3(map(max, tile, map(min, _LEAST_TILE, region.shape)))
        self.tiles = Tiles(region, round_up(tile, self._window.output))
        keras.backend.clear_session(free_memory=False)  # so that unnamed layers get the same names
        _, network = build_networks(model, self._window)
        weights.assign(network.weights, arrays, "The model")

        def apply(batch: tf.Tensor) -> tf.Tensor:
            outputs = network(batch, training=False)
            return outputs if channels is None else tf.gather(outputs, channels, axis=-1)

        signature = tf.TensorSpec(network.input.shape)
        self._apply = tf.function(apply, autograph=False).get_concrete_function(signature)

    def __call__(self, tile: Box) -> np.ndarray:
        return predict_tile(
            lambda batch: self._apply(tf.constant(batch)).numpy(),
            self._window,
            self._image.read,
            self._image.box,
            tile & self.tiles.box,
        )
