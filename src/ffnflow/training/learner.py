"""Turns gradients into new weights: clipping, the optimiser, and the weights' moving average."""

import math
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from ffnflow.errors import UserError
from ffnflow.io.documents import Arrays, below, prefixed
from ffnflow.models import weights
from ffnflow.settings.training import OptimizerSettings
from ffnflow.training.schedule import Schedule
from ffnflow.training.task import MAIN_PART, Part


def _optimizer(settings: OptimizerSettings) -> keras.optimizers.Optimizer:
    rate, momentum, epsilon = settings.learning_rate, settings.momentum, settings.epsilon
    match settings.name:
        case "sgd":
            return keras.optimizers.SGD(rate)
        case "momentum":
            return keras.optimizers.SGD(rate, momentum)
        case "adagrad":
            return keras.optimizers.Adagrad(rate)
        case "adam":
            return keras.optimizers.Adam(rate, settings.beta1, settings.beta2, epsilon)
        case "rmsprop":
            return keras.optimizers.RMSprop(rate, settings.rmsprop_decay, momentum, epsilon)


def clip(gradients: list[tf.Tensor], settings: OptimizerSettings) -> list[tf.Tensor]:
    if limit := settings.clip_value:
        gradients = [tf.clip_by_value(gradient, -limit, limit) for gradient in gradients]
    if limit := settings.clip_norm:
        gradients = [tf.clip_by_norm(gradient, limit) for gradient in gradients]
    if limit := settings.clip_global_norm:
        gradients, _ = tf.clip_by_global_norm(gradients, limit)
    return gradients


class _PartLearner:
    def __init__(self, part: Part) -> None:
        self.part, self.variables = part, part.network.trainable_variables
        self.optimizer = _optimizer(part.optimizer)
        self.optimizer.build(self.variables)
        averaged = self.variables if part.optimizer.average_decay else []
        self.averages = {variable.path: tf.Variable(variable.value) for variable in averaged}
        self.apply = tf.function(self._apply, autograph=False)

    def split(self, vector: tf.Tensor) -> list[tf.Tensor]:
        shapes = [variable.shape for variable in self.variables]
        pieces = tf.split(vector, [math.prod(shape) for shape in shapes])
        return [tf.reshape(piece, shape) for piece, shape in zip(pieces, shapes, strict=True)]

    def _apply(self, gradient: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
        settings = self.part.optimizer
        self.optimizer.learning_rate.assign(settings.learning_rate * factor)
        self.optimizer.apply(clip(self.split(gradient), settings), self.variables)
        # A short memory at first, so that the random start is soon forgotten.
        updates = tf.cast(self.optimizer.iterations.value, tf.float32)
        decay = tf.minimum(settings.average_decay, updates / (updates + 9))
        for average, variable in zip(self.averages.values(), self.variables, strict=False):
            average.assign_add((1 - decay) * (variable.value - average))
        return tf.reduce_all(tf.math.is_finite(gradient))

    def state(self) -> Arrays:
        slots = {f"{i}": np.array(slot.numpy()) for i, slot in enumerate(self.optimizer.variables)}
        return {
            **prefixed("weights", weights.values(self.part.network.weights)),
            **prefixed("average", {name: value.numpy() for name, value in self.averages.items()}),
            **prefixed("optimizer", slots),
        }

    def restore(self, state: Arrays, source: object) -> None:
        weights.assign(self.part.network.weights, below("weights", state), source)
        for name, average in self.averages.items():
            average.assign(state[f"average/{name}"])
        for i, slot in enumerate(self.optimizer.variables):
            slot.assign(state[f"optimizer/{i}"])


class Learner:
    def __init__(self, parts: Mapping[str, Part], schedule: Schedule) -> None:
        self.schedule = schedule
        self._parts = {name: _PartLearner(part) for name, part in parts.items()}

    def rate(self, step: int) -> float:
        return self._parts[MAIN_PART].part.optimizer.learning_rate * self.schedule.factor(step)

    def apply(self, part: str, gradient: tf.Tensor, step: int) -> None:
        if not self._parts[part].apply(
            gradient, tf.constant(self.schedule.factor(step), "float32")
        ):
            raise UserError(
                f"The loss or its gradient is not finite at step {step + 1}. The checkpoints "
                "are intact. Lower optimizer.learning_rate, or check `mean` and `stddev`."
            )

    def state(self) -> Arrays:
        states = (prefixed(name, part.state()) for name, part in self._parts.items())
        return {name: array for state in states for name, array in state.items()}

    def restore(self, state: Arrays, source: object) -> None:
        for name, part in self._parts.items():
            part.restore(below(name, state), source)


def model_weights(state: Arrays) -> Arrays:
    """The weights to evaluate and save, out of a learner's state: the averaged ones, if kept."""
    return below(f"{MAIN_PART}/weights", state) | below(f"{MAIN_PART}/average", state)
