"""Teaches a network the affinities between voxels."""

import functools
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from ffnflow.artifacts.checkpoints import MAIN_PART
from ffnflow.artifacts.documents import Arrays
from ffnflow.metrics.boundaries import boundary_scores
from ffnflow.metrics.counts import Counts
from ffnflow.models.dense import build_networks, is_compiled
from ffnflow.models.unet import EMBEDDING
from ffnflow.settings.affinity import AffinityRun
from ffnflow.tasks.affinity.loss import affinity_loss
from ffnflow.tasks.affinity.stream import AffinityStream
from ffnflow.training.precision import layers_in, precision_of, with_loss_scaling
from ffnflow.training.streams import Batch
from ffnflow.training.trainable import Trainable


class AffinityTrainable(Trainable[AffinityRun]):
    headline = ("precision", "recall", "f1")
    _stream = AffinityStream

    def __init__(self, run: AffinityRun) -> None:
        precision, xla = precision_of(run.optimizer), is_compiled(run.model, run.backend.xla)
        with layers_in(precision):
            network, _ = build_networks(run.model, run.model.training_window)
        super().__init__(run, network, xla)
        self._precision = precision
        self._learn = with_loss_scaling(self._gradient_and_loss, precision, xla)
        self._predict = tf.function(
            lambda image: self._shortest(self._network(image, training=False)), autograph=False
        )

    def forward(self, batch: Batch) -> np.ndarray:
        return self._predict(batch.image).numpy()

    def scores(self, counts: Counts) -> dict[str, float]:
        return boundary_scores(counts)

    def merit(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        return (scores["f1"],)

    def inspect(self, batch: Batch) -> tuple[float, Arrays]:
        """The loss, the prediction, d(loss)/d(prediction) and any embedding. Nothing is learnt."""
        logits, *embedding = self._with_embedding(batch.image, training=False)
        logits = tf.cast(logits, tf.float32)
        with tf.GradientTape() as tape:
            tape.watch(logits)
            loss = self._loss(logits, batch.targets, batch.weights)
        slope = tf.sigmoid(logits) * tf.sigmoid(-logits)
        arrays = {
            "prediction": tf.sigmoid(logits),
            "gradient": tf.math.divide_no_nan(tape.gradient(loss, logits), slope),
        }
        if embedding:
            arrays[EMBEDDING] = tf.cast(embedding[0], tf.float32)
        return float(loss), {name: array.numpy() for name, array in arrays.items()}

    @functools.cached_property
    def _with_embedding(self) -> keras.Model:
        network = self._network
        inner = [layer.output for layer in network.layers if layer.name == EMBEDDING]
        return keras.Model(network.input, (network.output, *inner))

    def _shortest(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(tf.cast(tf.gather(logits, self._run.model.shortest, axis=-1), tf.float32))

    def _loss(self, logits: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        return affinity_loss(self._run.loss, self._run.model.foreground, logits, targets, weights)

    def _gradient_and_loss(
        self, scale: tf.Tensor, image: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        with tf.GradientTape() as tape:
            logits = self._network(image, training=True)
            loss = self._loss(tf.cast(logits, tf.float32), targets, weights)
            scaled = loss * scale
        return self.parts[MAIN_PART].gradient(tape, scaled), loss, self._shortest(logits)
