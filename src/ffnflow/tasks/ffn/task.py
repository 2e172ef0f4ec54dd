"""Teaches a network to improve its own guess of the object at the centre."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from ffnflow.io.checkpoints import MAIN_PART
from ffnflow.metrics.counts import Counts
from ffnflow.metrics.patches import patch_scores
from ffnflow.models.ffn import build_network
from ffnflow.models.losses import mask_loss
from ffnflow.settings.ffn import FfnRun
from ffnflow.tasks.ffn.stream import Batch, CanvasStream
from ffnflow.training.examples import Examples, Slots
from ffnflow.training.task import Part, Update


class FfnTask:
    headline: tuple[str, ...] = ("precision", "recall", "f1", "f1_at_half")

    def __init__(self, run: FfnRun) -> None:
        self._run = run
        self._network = build_network(run.model, run.geometry)
        self.parts = {MAIN_PART: Part(self._network, run.optimizer)}
        self._learn = tf.function(self._loss_and_gradient, autograph=False)
        # The batch shrinks as an evaluation runs out of examples.
        self._predict = tf.function(
            lambda *inputs: self._network(list(inputs), training=run.model.adaptive_norm),
            input_signature=[tf.TensorSpec(given.shape) for given in self._network.inputs],
            autograph=False,
        )

    def stream(self, examples: Examples, slots: Slots, training: bool) -> CanvasStream:
        return CanvasStream(self._run, examples, slots, training)

    def gradients(self, batch: Batch, step: int) -> Update:
        loss, gradient, logits = self._learn(*batch, tf.constant(step, "float32"))
        return Update(MAIN_PART, gradient, Counts(loss_sum=float(loss), losses=1), logits.numpy())

    def forward(self, batch: Batch) -> np.ndarray:
        return self._predict(batch.image, batch.canvas).numpy()

    def scores(self, counts: Counts) -> dict[str, float]:
        return patch_scores(counts)

    def merit(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        return scores["f1"], -scores["patch_loss"]

    def _loss(
        self, logits: tf.Tensor, target: tf.Tensor, weights: tf.Tensor, step: tf.Tensor
    ) -> tf.Tensor:
        return mask_loss(self._run.loss, logits, target, weights, step)

    def _loss_and_gradient(
        self,
        image: tf.Tensor,
        canvas: tf.Tensor,
        target: tf.Tensor,
        weights: tf.Tensor,
        step: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            logits = self._network([image, canvas], training=True)
            loss = self._loss(logits, target, weights, step)
        return loss, self.parts[MAIN_PART].gradient(tape, loss), logits
