"""A saved FFN as a function from arrays to arrays."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from ffnflow.artifacts.documents import Arrays
from ffnflow.models import weights
from ffnflow.models.batching import Batched
from ffnflow.models.winograd_op import winograd_if_faster
from ffnflow.settings.ffn import FfnGeometry
from ffnflow.settings.networks import AnyNetwork
from ffnflow.tasks.ffn.network import build_network


def flood_network(
    model: AnyNetwork,
    geometry: FfnGeometry,
    arrays: Arrays,
    tuned: bool = True,
    batch_size: int = 1,
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Maps one image (z, y, x, channels) and canvas (z, y, x) to the new canvas.

    With a `batch_size` above 1, that many threads may call it at once.
    """
    keras.backend.clear_session(free_memory=False)  # so that unnamed layers get the same names
    network = build_network(model, geometry)
    weights.assign(network.weights, arrays, "The model")
    twin = winograd_if_faster(model, geometry, arrays) if tuned and batch_size == 1 else None
    if twin:
        return twin

    def apply(images: tf.Tensor, canvases: tf.Tensor) -> tf.Tensor:
        return network([images, canvases[..., None]], training=model.adaptive_norm)[..., 0]

    shapes = (batch_size, *network.inputs[0].shape[1:]), (batch_size, *geometry.canvas_fov)
    traced = tf.function(apply, autograph=False).get_concrete_function(*map(tf.TensorSpec, shapes))

    def run(images: np.ndarray, canvases: np.ndarray) -> np.ndarray:
        return traced(tf.constant(images), tf.constant(canvases)).numpy()

    if batch_size > 1:
        return Batched(run, batch_size)
    return lambda image, canvas: run(image[None], canvas[None])[0]
