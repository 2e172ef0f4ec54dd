"""Convolutions whose kernel is divided by its largest singular value."""

from typing import Any

import keras
import tensorflow as tf

_ITERATIONS = 20


def spectrally_normalised(kernel: tf.Tensor) -> tf.Tensor:
    """Power iteration from a fixed start. Keras's wrapper keeps state and overwrites the kernel
    in the forward pass, which a parameter server would never see."""
    matrix = tf.reshape(kernel, [-1, kernel.shape[-1]])
    gram = tf.stop_gradient(tf.matmul(matrix, matrix, transpose_a=True))
    direction = tf.random.stateless_normal([kernel.shape[-1], 1], seed=[0, 0])
    for _ in range(_ITERATIONS):
        direction = tf.math.l2_normalize(gram @ direction)
    return kernel / tf.norm(matrix @ direction)


class SpectralConv3D(keras.layers.Conv3D):
    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        exact = tf.cast(tf.convert_to_tensor(kernel), tf.float32)  # in mixed precision too
        return super().convolution_op(inputs, tf.cast(spectrally_normalised(exact), inputs.dtype))
