"""A saved FFN as a function from arrays to arrays."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from ffnflow.geometry import FfnGeometry
from ffnflow.io.documents import Arrays
from ffnflow.models import weights, winograd
from ffnflow.models.ffn import build_network
from ffnflow.settings.networks import AnyNetwork, StandardNetwork


def flood_network(
    model: AnyNetwork, geometry: FfnGeometry, arrays: Arrays, tuned: bool = True
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Maps one image (z, y, x, channels) and canvas (z, y, x) to the new canvas."""
    keras.backend.clear_session(free_memory=False)  # so that unnamed layers get the same names
    network = build_network(model, geometry)
    weights.assign(network.weights, arrays, "The model")
    if tuned and winograd.suits(model) and not tf.config.get_visible_devices("GPU"):
        assert isinstance(model, StandardNetwork)
        threads = tf.config.threading.get_intra_op_parallelism_threads() or 1
        return winograd.WinogradNetwork(model, geometry.fov, arrays, threads)

    def apply(image: tf.Tensor, canvas: tf.Tensor) -> tf.Tensor:
        inputs = [image[None], canvas[None, ..., None]]
        return network(inputs, training=model.adaptive_norm)[0, ..., 0]

    shapes = network.inputs[0].shape[1:], geometry.canvas_fov
    traced = tf.function(apply, autograph=False).get_concrete_function(*map(tf.TensorSpec, shapes))
    return lambda image, canvas: traced(tf.constant(image), tf.constant(canvas)).numpy()
