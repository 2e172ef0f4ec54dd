"""Teaches a network to improve its own guess of the object at the centre."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from ffnflow.artifacts.checkpoints import MAIN_PART
from ffnflow.metrics.counts import Counts
from ffnflow.metrics.patches import TARGET_INSIDE, TARGET_OUTSIDE, patch_scores
from ffnflow.models.winograd_op import WinogradOperation
from ffnflow.runtime import devices
from ffnflow.settings.ffn import FfnRun
from ffnflow.settings.networks import BuiltInNetwork
from ffnflow.settings.training import Precision
from ffnflow.tasks.ffn.losses import mask_loss
from ffnflow.tasks.ffn.network import build_network
from ffnflow.tasks.ffn.stream import Batch, CanvasStream
from ffnflow.training.precision import layers_in, with_loss_scaling
from ffnflow.training.trainable import Trainable, Update


def _step_style(run: FfnRun) -> tuple[Precision, bool]:
    """The precision, and whether XLA compiles. A user's own network may bear neither."""
    is_built_in, xla = isinstance(run.model, BuiltInNetwork), run.backend.xla
    if xla is None:
        xla = is_built_in and devices.has_gpu() and run.loss.can_be_compiled
    usual: Precision = "mixed_float16" if is_built_in and devices.has_tensor_cores() else "float32"
    return run.optimizer.precision or usual, xla


class FfnTrainable(Trainable[FfnRun]):
    headline = ("precision", "recall", "f1", "f1_at_half")
    _stream = CanvasStream

    def __init__(self, run: FfnRun, tuned: bool = True) -> None:
        """Unless `tuned`, it is TensorFlow's plain float32 on any device."""
        precision, xla = _step_style(run) if tuned else ("float32", False)
        with layers_in(precision):
            network = build_network(run.model, run.geometry)
        super().__init__(run, network, xla)
        if tuned and precision == "float32" and not xla:
            self._network = WinogradOperation.if_faster(network, run.model, run.geometry)
        self._learn = with_loss_scaling(self._gradient_and_loss, precision, xla)
        # The batch shrinks as an evaluation runs out of examples.
        self._predict = tf.function(
            lambda *inputs: self._network(list(inputs), training=run.model.adaptive_norm),
            input_signature=[tf.TensorSpec(given.shape) for given in network.inputs],
            autograph=False,
        )

    def gradients(self, batch: Batch, step: int) -> Update:
        return super().gradients((*batch, tf.constant(step, "float32")), step)

    def forward(self, batch: Batch) -> np.ndarray:
        return self._predict(batch.image, batch.canvas).numpy()

    def scores(self, counts: Counts) -> dict[str, float]:
        return patch_scores(counts)

    def merit(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        return scores["f1"], -scores["patch_loss"]

    def _truth(self, inside: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The target and the weights, as float32."""
        emphasis = tf.where(inside, float(self._run.loss.object_weight), 1.0)
        target = tf.where(inside, TARGET_INSIDE, TARGET_OUTSIDE)
        return target, emphasis * tf.cast(weights, tf.float32)

    def _loss(
        self, logits: tf.Tensor, target: tf.Tensor, weights: tf.Tensor, step: tf.Tensor
    ) -> tf.Tensor:
        return mask_loss(self._run.loss, logits, target, weights, step)

    def _gradient_and_loss(self, scale: tf.Tensor, *inputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        image, canvas, inside, weights, step = inputs
        target, weights = self._truth(inside, weights)
        with tf.GradientTape() as tape:
            logits = self._network([image, canvas], training=True)
            loss = self._loss(logits, target, weights, step)
            scaled = loss * scale
        return self.parts[MAIN_PART].gradient(tape, scaled), loss, logits
