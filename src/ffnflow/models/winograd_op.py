"""The Winograd network as a TensorFlow operation, so that any loss and optimiser can train it."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ffnflow.artifacts.documents import Arrays
from ffnflow.models import weights
from ffnflow.models.winograd import WinogradNetwork, suits
from ffnflow.settings.ffn import FfnGeometry
from ffnflow.settings.networks import AnyNetwork, StandardNetwork


def winograd_if_faster(
    model: AnyNetwork, geometry: FfnGeometry, arrays: Arrays
) -> WinogradNetwork | None:
    if not suits(model) or tf.config.get_visible_devices("GPU"):
        return None
    assert isinstance(model, StandardNetwork)
    threads = tf.config.threading.get_intra_op_parallelism_threads() or 1
    return WinogradNetwork(model, geometry.fov, arrays, threads)


class WinogradOperation:
    """Is called like the Keras `network`, and has gradients for its variables alone."""

    def __init__(self, network: keras.Model, twin: WinogradNetwork) -> None:
        self._variables, self._twin = network.weights, twin
        self._traces: list[list[np.ndarray]] = []  # of the last batch in training

    @staticmethod
    def if_faster(network: keras.Model, model: AnyNetwork, geometry: FfnGeometry) -> Any:
        """The operation where it is faster, and otherwise the network itself."""
        twin = winograd_if_faster(model, geometry, weights.values(network.weights))
        return WinogradOperation(network, twin) if twin else network

    def __call__(self, inputs: Sequence[tf.Tensor], training: bool) -> tf.Tensor:
        @tf.custom_gradient
        def apply(*values: tf.Tensor) -> Any:
            def backward(of_logits: tf.Tensor) -> list[tf.Tensor]:
                found = tf.numpy_function(self._backward, [of_logits], [tf.float32] * len(values))
                return [tf.ensure_shape(a, b.shape) for a, b in zip(found, values, strict=True)]

            logits = tf.numpy_function(self._forward, [training, *inputs, *values], tf.float32)
            return tf.ensure_shape(logits, inputs[1].shape), backward

        return apply(*(tf.identity(variable.value) for variable in self._variables))

    def _forward(
        self, training: bool, images: np.ndarray, canvases: np.ndarray, *values: np.ndarray
    ) -> np.ndarray:
        self._twin.load({one.path: v for one, v in zip(self._variables, values, strict=True)})
        if training and len(self._traces) != len(images):
            self._traces = [self._twin.new_trace() for _ in images]
        traces = self._traces if training else [[]] * len(images)
        return np.stack(list(map(self._twin, images, canvases[..., 0], traces)))[..., None]

    def _backward(self, of_logits: np.ndarray) -> list[np.ndarray]:
        gradients = self._twin.gradients(self._traces, of_logits[..., 0])
        return [gradients[variable.path] for variable in self._variables]
