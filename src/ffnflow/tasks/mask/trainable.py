"""Teaches a network the class of each voxel."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from ffnflow.artifacts.checkpoints import MAIN_PART
from ffnflow.inference.tiling import averaged_over_flips
from ffnflow.metrics.classes import class_scores
from ffnflow.metrics.counts import Counts
from ffnflow.models.dense import build_networks, is_compiled
from ffnflow.settings.mask import MaskRun
from ffnflow.tasks.mask.losses import class_loss
from ffnflow.tasks.mask.outputs import classes_of
from ffnflow.tasks.mask.stream import MaskStream
from ffnflow.training.precision import layers_in, precision_of, with_loss_scaling
from ffnflow.training.streams import Batch
from ffnflow.training.trainable import Trainable


class MaskTrainable(Trainable[MaskRun]):
    headline = ("mean_precision", "mean_recall", "mean_dice", "accuracy")
    _stream = MaskStream

    def __init__(self, run: MaskRun, to_score: bool = False) -> None:
        self._window = run.model.scoring_window(run.segmentation)
        xla = is_compiled(run.model, run.backend.xla)
        precision = "float32" if to_score else precision_of(run.optimizer)  # as it predicts
        with layers_in(precision):
            network, tiled = build_networks(run.model, self._window)
        super().__init__(run, network, xla)
        self._learn = with_loss_scaling(self._gradient_and_loss, precision, xla)
        predict = tf.function(
            lambda image: tf.cast(tiled(image, training=False), tf.float32),
            input_signature=[tf.TensorSpec(tiled.input.shape)],
            autograph=False,
        )
        flips = run.segmentation.flips if run.segmentation else 1
        self._predict = averaged_over_flips(
            lambda image: predict(image).numpy(), self._window, flips
        )

    def forward(self, batch: Batch) -> np.ndarray:
        step = self._window.batch_size  # a window may be far larger than the FOV
        pieces = np.split(batch.image, range(step, len(batch.image), step))
        return np.concatenate([classes_of(self._predict(piece)) for piece in pieces])

    def scores(self, counts: Counts) -> dict[str, float]:
        return class_scores(counts, self._run.model.classes)

    def merit(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        return scores["mean_dice"], scores["accuracy"]

    def _gradient_and_loss(
        self, scale: tf.Tensor, image: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            outputs = tf.cast(self._network(image, training=True), tf.float32)
            loss = class_loss(self._run.loss_name, self._run.loss, outputs, labels, weights)
            scaled = loss * scale
        return self.parts[MAIN_PART].gradient(tape, scaled), loss, classes_of(outputs)
