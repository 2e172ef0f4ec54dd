"""The loss of an affinity run. All tensors are (n, z, y, x, outputs), with foreground last."""

import tensorflow as tf

from ffnflow.settings.affinity import AffinityLoss


def affinity_loss(
    settings: AffinityLoss,
    foreground: bool,
    logits: tf.Tensor,
    targets: tf.Tensor,
    weights: tf.Tensor,
) -> tf.Tensor:
    targets = tf.cast(targets, tf.float32)
    if settings.name == "mse":
        losses = weights * tf.square(tf.sigmoid(logits) - targets)
    else:
        losses = weights * tf.nn.sigmoid_cross_entropy_with_logits(targets, logits)

    def mean(channels: slice) -> tf.Tensor:
        counted = tf.math.count_nonzero(weights[..., channels], dtype=tf.float32)
        return tf.math.divide_no_nan(tf.reduce_sum(losses[..., channels]), counted)

    if not foreground:
        return settings.affinity_weight * mean(slice(None))
    of_affinities, of_foreground = mean(slice(-1)), mean(slice(-1, None))
    return settings.affinity_weight * of_affinities + settings.foreground_weight * of_foreground
