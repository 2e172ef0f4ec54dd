"""What the loop needs from a task."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import keras
import numpy as np
import tensorflow as tf

from ffnflow.artifacts.checkpoints import MAIN_PART
from ffnflow.metrics.counts import Counts
from ffnflow.settings.training import OptimizerSettings, RunSettings
from ffnflow.training.examples import Examples, Slots
from ffnflow.training.streams import Stream

R = TypeVar("R", bound=RunSettings)


def flatten(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.zeros(0), *(tf.reshape(tensor, [-1]) for tensor in tensors)], 0)


def split(vector: tf.Tensor, variables: Sequence[Any]) -> list[tf.Tensor]:
    """The inverse of `flatten`. Elements beyond the last variable are dropped."""
    sizes = [math.prod(variable.shape) for variable in variables]
    pieces = tf.split(vector, [*sizes, vector.shape[0] - sum(sizes)])
    return [tf.reshape(piece, v.shape) for piece, v in zip(pieces, variables, strict=False)]


@dataclass(frozen=True)
class Part:
    """A network with an optimiser of its own."""

    network: keras.Model
    optimizer: OptimizerSettings
    xla: bool = False  # whether its steps are compiled

    @property
    def variables(self) -> list[Any]:
        """Those that the optimiser changes."""
        return self.network.trainable_variables if self.optimizer.trainable == "all" else []

    def gradient(self, tape: tf.GradientTape, loss: tf.Tensor) -> tf.Tensor:
        """All gradients as one vector, which ranks exchange in one message.

        The loss is its last element, so every rank learns if one rank's is not finite.
        """
        variables = [variable.value for variable in self.variables]
        if not variables:
            return flatten([loss])
        return flatten([*tape.gradient(loss, variables, unconnected_gradients="zero"), loss])


@dataclass(frozen=True)
class Update:
    part: str
    gradient: tf.Tensor
    counts: Counts  # `loss_sum` and the number of `losses`, to be summed over steps and ranks
    outputs: np.ndarray | None  # to feed back to the stream


class Trainable(Generic[R]):
    headline: tuple[str, ...]  # the scores for the progress line; precision and recall first
    _stream: type[Stream]
    _learn: Callable[..., Sequence[tf.Tensor]]  # from a batch to gradient, loss and outputs

    def __init__(self, run: R, network: keras.Model, xla: bool) -> None:
        self._run, self._network = run, network
        self.parts = {MAIN_PART: Part(network, run.optimizer, xla)}

    def stream(self, examples: Examples, slots: Slots, training: bool) -> Stream:
        return self._stream(self._run, examples, slots, training)

    def gradients(self, batch: Any, step: int) -> Update:
        gradient, loss, outputs = self._learn(*batch)
        return Update(MAIN_PART, gradient, Counts(loss_sum=float(loss), losses=1), outputs.numpy())

    def forward(self, batch: Any) -> np.ndarray:
        raise NotImplementedError

    def scores(self, counts: Counts) -> dict[str, float]:
        raise NotImplementedError

    def merit(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        """Orders checkpoints and examples. Higher is better."""
        raise NotImplementedError
