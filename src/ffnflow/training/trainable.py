"""What the loop needs from a task."""

import math
from collections.abc import Mapping, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from ffnflow.artifacts.documents import Arrays
from ffnflow.metrics.counts import Counts
from ffnflow.settings.training import OptimizerSettings
from ffnflow.training.examples import Examples, Slots

KEPT_IN_TRAINING = 16  # finished examples, for the summaries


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
        gradients = variables and tape.gradient(loss, variables, unconnected_gradients="zero")
        return flatten([*gradients, loss])


@dataclass(frozen=True)
class Update:
    part: str
    gradient: tf.Tensor
    counts: Counts  # `loss_sum` and the number of `losses`, to be summed over steps and ranks
    outputs: np.ndarray | None  # to feed back to the stream


@dataclass(frozen=True)
class Finished:
    """An example that a stream is done with."""

    index: int
    counts: Counts
    # For each plane, uint8 (3, height, width), grey or with RGB after: image, truth, prediction.
    pictures: Arrays


class Stream(Protocol):
    @property
    def finished(self) -> MutableSequence[Finished]:
        """The latest examples in training, and all of them in evaluation."""

    def next(self) -> Any | None:
        """The next batch, or None once a stream that ends has ended."""

    def feed(self, outputs: np.ndarray | None) -> Counts:
        """Take the outputs for the last batch, and count the examples that they complete."""

    def state(self) -> list[Arrays]:
        """What each slot has consumed, never what was prefetched. Each has an `index`."""

    def restore(self, state: list[Arrays]) -> None: ...

    def close(self) -> None: ...


class Trainable(Protocol):
    headline: tuple[str, ...]  # the scores for the progress line; precision and recall first

    @property
    def parts(self) -> Mapping[str, Part]: ...

    def stream(self, examples: Examples, slots: Slots, training: bool) -> Stream:
        """Endless and augmented for training. Otherwise each example comes once, as it is."""

    def gradients(self, batch: Any, step: int) -> Update: ...

    def forward(self, batch: Any) -> np.ndarray: ...

    def scores(self, counts: Counts) -> dict[str, float]: ...

    def merit(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        """Orders checkpoints and examples. Higher is better."""
