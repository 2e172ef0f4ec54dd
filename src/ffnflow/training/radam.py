"""Rectified Adam (Liu et al. 2020), which Keras lacks."""

from typing import Any

import keras
import tensorflow as tf

_LEAST_MEMORY = 5  # below it the second moment is too uncertain to use; PyTorch's choice


class RAdam(keras.optimizers.Optimizer):
    def __init__(self, learning_rate: float, beta1: float, beta2: float, epsilon: float) -> None:
        super().__init__(learning_rate, name="radam")
        self._betas, self._epsilon = (beta1, beta2), epsilon

    def build(self, variables: list[Any]) -> None:
        super().build(variables)
        self._means, self._squares = self.add_optimizer_variables(variables, ["mean", "square"])

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        (beta1, beta2), index = self._betas, self._get_variable_index(variable)
        mean, square = self._means[index], self._squares[index]
        self.assign_add(mean, (1 - beta1) * (gradient - mean))
        self.assign_add(square, (1 - beta2) * (tf.square(gradient) - square))

        step = tf.cast(self.iterations + 1, tf.float64)  # `memory` is a difference of large numbers
        filled1, filled2 = (1 - tf.constant(beta, tf.float64) ** step for beta in self._betas)
        limit = 2 / (1 - beta2) - 1
        memory = limit - 2 * step * (1 - filled2) / filled2
        variance = (memory - 4) * (memory - 2) * limit / ((limit - 4) * (limit - 2) * memory)
        gain = tf.cast(tf.sqrt(variance * filled2), tf.float32)
        adaptive = tf.where(memory > _LEAST_MEMORY, gain / (tf.sqrt(square) + self._epsilon), 1.0)
        self.assign_sub(variable, learning_rate * adaptive * mean / tf.cast(filled1, tf.float32))
