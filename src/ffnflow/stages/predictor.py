"""A saved U-Net, or another dense network, applied to the tiles of one image."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf

from ffnflow.errors import UserError
from ffnflow.geometry import Box, Vec3, round_up, show, vec3
from ffnflow.io.documents import Arrays
from ffnflow.io.labelled import checked_box
from ffnflow.io.models import DenseCard, ModelCard
from ffnflow.io.volumes import open_volume
from ffnflow.models import weights
from ffnflow.models.dense import build_networks
from ffnflow.settings.segmentation import TileSettings
from ffnflow.settings.volumes import VolumeSource
from ffnflow.tiling import Tiles, predict_tile

log = logging.getLogger(__name__)

Item = TypeVar("Item")

_PROGRESS_SECONDS = 20
_CACHE_BYTES = 64 << 20
_LEAST_TILE: Vec3 = (16, 1, 1)  # a tile becomes a file, and single sections would make millions


class Image:
    """A volume's image as the model sees it."""

    def __init__(self, source: VolumeSource, card: ModelCard) -> None:
        self.volume = open_volume(source.image, _CACHE_BYTES)
        self.box = checked_box(source, self.volume)
        self.mean = card.normalisation.mean if source.mean is None else source.mean
        self.stddev = source.stddev or card.normalisation.stddev
        self.voxel_size = ours = source.voxel_size or self.volume.voxel_size
        if ours and card.voxel_size and not np.allclose(ours, card.voxel_size, rtol=0.1):
            learnt = show(card.voxel_size)
            log.warning(f"Warning: the model learnt voxels of {learnt} nm, not {show(ours)}.")
        self._scale_is_in_doubt = source.mean is None

    def read(self, box: Box) -> np.ndarray:
        """float32 (z, y, x, 1)."""
        image = (self.volume.read(box).astype(np.float32) - self.mean) / self.stddev
        if not np.isfinite(image).all():
            raise UserError(f"{self.volume.reference} holds NaN or infinite values in {box}.")
        self.check_scale(image)
        return image[..., None]

    def check_scale(self, image: np.ndarray) -> None:
        """Of normalised values."""
        if self._scale_is_in_doubt and abs(shift := float(image.mean())) > 20:
            self._scale_is_in_doubt = False
            log.warning(
                f"Warning: {self.volume.reference} has grey values around "
                f"{self.mean + shift * self.stddev:g}, and the model learnt ones around "
                f"{self.mean:g}. Give this volume its own mean and stddev."
            )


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

        signature = [tf.TensorSpec(network.input.shape)]
        self._apply: Callable = tf.function(apply, input_signature=signature, autograph=False)

    def __call__(self, tile: Box) -> np.ndarray:
        return predict_tile(
            lambda batch: self._apply(batch).numpy(),
            self._window,
            self._image.read,
            self._image.box,
            tile & self.tiles.box,
        )


def with_progress(items: Sequence[Item], noun: str) -> Iterator[Item]:
    started = logged = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) > logged + _PROGRESS_SECONDS:
            left = timedelta(seconds=round((now - started) * (len(items) / done - 1)))
            log.info(f"{noun} {done}/{len(items)}  {left} left")
            logged = now
