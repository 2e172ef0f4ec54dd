"""Teaches a network the class of each voxel."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from ffnflow.artifacts.checkpoints import MAIN_PART
from ffnflow.metrics.classes import class_scores
from ffnflow.metrics.counts import Counts
from ffnflow.models.dense import build_networks
from ffnflow.settings.mask import MaskRun
from ffnflow.tasks.mask.losses import class_loss
from ffnflow.tasks.mask.outputs import classes_of
from ffnflow.tasks.mask.stream import MaskStream
from ffnflow.training.examples import Examples, Slots
from ffnflow.training.patches import Batch
from ffnflow.training.trainable import Part, Update


class MaskTrainable:
    headline: tuple[str, ...] = ("mean_precision", "mean_recall", "mean_dice", "accuracy")

    def __init__(self, run: MaskRun) -> None:
        self._run, self._window = run, run.model.scoring_window(run.segmentation)
        self._network, tiled = build_networks(run.model, self._window)
        part = Part(self._network, run.optimizer, bool(run.backend.xla))
        self.parts = {MAIN_PART: part}
        self._learn = tf.function(self._loss_and_gradient, autograph=False, jit_compile=part.xla)
        self._predict = tf.function(
            lambda image: classes_of(tiled(image, training=False)),
            input_signature=[tf.TensorSpec(tiled.input.shape)],
            autograph=False,
        )

    def stream(self, examples: Examples, slots: Slots, training: bool) -> MaskStream:
        return MaskStream(self._run, examples, slots, training)

    def gradients(self, batch: Batch, step: int) -> Update:
        loss, gradient, classes = self._learn(*batch)
        return Update(MAIN_PART, gradient, Counts(loss_sum=float(loss), losses=1), classes.numpy())

    def forward(self, batch: Batch) -> np.ndarray:
        step = self._window.batch_size  # a window may be far larger than the FOV
        pieces = np.split(batch.image, range(step, len(batch.image), step))
        return np.concatenate([self._predict(piece).numpy() for piece in pieces])

    def scores(self, counts: Counts) -> dict[str, float]:
        return class_scores(counts, self._run.model.classes)

    def merit(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        return scores["mean_dice"], scores["accuracy"]

    def _loss_and_gradient(
        self, image: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            outputs = self._network(image, training=True)
            loss = class_loss(self._run.loss_name, self._run.loss, outputs, labels, weights)
        return loss, self.parts[MAIN_PART].gradient(tape, loss), classes_of(outputs)
