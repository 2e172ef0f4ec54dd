"""An FFN that also learns to fool a discriminator. The two take turns."""

from typing import Any

import keras
import tensorflow as tf

from ffnflow.geometry import Vec3
from ffnflow.metrics.counts import Counts, ratio
from ffnflow.settings.ffn import FfnRun
from ffnflow.tasks.ffn.losses import cross_entropy, probabilities
from ffnflow.tasks.ffn.spectral import SpectralConv3D
from ffnflow.tasks.ffn.stream import Batch
from ffnflow.tasks.ffn.trainable import FfnTrainable
from ffnflow.training.trainable import Part, Update

ADVERSARY = "adversary"


def build_discriminator(size: Vec3, patchgan: bool, spectral: bool) -> keras.Model:
    """Tells true masks from predicted ones: maps (n, z, y, x, 1) to a logit."""
    convolution = SpectralConv3D if spectral else keras.layers.Conv3D

    def halve(x: Any, features: int, width: int) -> Any:
        name = f"conv{features}"
        return convolution(features, (1, width, width), (1, 2, 2), "same", name=name)(x)

    x = mask = keras.Input((*size, 1), name="mask")
    if patchgan:
        x = keras.layers.BatchNormalization(name="norm")(halve(x, 64, 3))
        x = halve(keras.ops.leaky_relu(x, 0.3), 128, 3)
        return keras.Model(mask, keras.ops.sum(keras.layers.Flatten()(x), axis=1, keepdims=True))
    for features in (64, 128):
        x = keras.ops.leaky_relu(halve(x, features, 5), 0.3)
        x = keras.layers.Dropout(0.3, name=f"dropout{features}")(x)
    return keras.Model(mask, keras.layers.Dense(1, name="logit")(keras.layers.Flatten()(x)))


class AdversarialTrainable(FfnTrainable):
    def __init__(self, run: FfnRun, seed: int) -> None:
        super().__init__(run)
        assert run.loss.adversary
        self._settings, self._seed = run.loss.adversary, seed % 2**31
        patchgan, spectral = "patchgan" in run.loss.name, self._settings.spectral_normalization
        self._discriminator = build_discriminator(run.geometry.output_fov, patchgan, spectral)
        self.parts[ADVERSARY] = Part(self._discriminator, self._settings.optimizer_settings)
        self._learn_to_tell = tf.function(self._adversary_loss_and_gradient, autograph=False)

    def gradients(self, batch: Batch, step: int) -> Update:
        if not self._settings.trains_at(step):
            return super().gradients(batch, step)
        loss, gradient = self._learn_to_tell(batch, tf.constant(step))
        counts = Counts(adversary_loss_sum=float(loss), adversary_losses=1)
        return Update(ADVERSARY, gradient, counts, outputs=None)  # the canvas stays as it is

    def scores(self, counts: Counts) -> dict[str, float]:
        adversary_loss = ratio(counts["adversary_loss_sum"], counts["adversary_losses"])
        return {**super().scores(counts), "adversary_loss": adversary_loss}

    def _loss(
        self, logits: tf.Tensor, target: tf.Tensor, weights: tf.Tensor, step: tf.Tensor
    ) -> tf.Tensor:
        verdicts = self._discriminator(probabilities(logits, target, weights), training=False)
        fooling = cross_entropy(verdicts, tf.ones_like(verdicts), 1.0)
        if not self._run.loss.name.endswith("_sce"):
            return fooling
        return cross_entropy(logits, target, weights) + self._run.loss.weight * fooling

    def _adversary_loss_and_gradient(self, batch: Batch, step: tf.Tensor) -> tuple[tf.Tensor, ...]:
        settings, inputs = self._settings, [batch.image, batch.canvas]
        target, weights = self._truth(batch.inside, batch.weights)
        predicted = probabilities(self._network(inputs, training=False), target, weights)
        with tf.GradientTape() as tape:
            # One batch, so that batch norm cannot tell the two kinds by their statistics.
            verdicts = self._discriminator(tf.concat([target, predicted], 0), training=True)
            real, fake = tf.split(verdicts, 2)
            labels = tf.ones_like(real)
            if settings.smooth_labels:
                spread = settings.label_mean, settings.label_stddev
                labels = tf.random.stateless_normal(real.shape, [self._seed, step], *spread)
            loss = cross_entropy(real, labels, 1.0) + cross_entropy(fake, tf.zeros_like(fake), 1.0)
        return loss, self.parts[ADVERSARY].gradient(tape, loss)
