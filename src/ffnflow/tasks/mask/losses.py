"""The losses of a mask run. Labels and weights are (n, z, y, x); outputs have channels too."""

import tensorflow as tf

from ffnflow.settings.mask import MaskLoss, MaskLossName
from ffnflow.tasks.mask.outputs import output_probabilities

_VOXELS = (0, 1, 2, 3)
_LEAST_SHARE = 1e-4  # keeps the weight of a nearly absent class finite


def class_loss(
    name: MaskLossName,
    settings: MaskLoss,
    outputs: tf.Tensor,
    labels: tf.Tensor,
    weights: tf.Tensor,
) -> tf.Tensor:
    channels = outputs.shape[-1]
    one_hot = tf.one_hot(labels, max(channels, 2))
    weights *= tf.linalg.matvec(one_hot, _class_weights(settings, one_hot, weights))
    target = one_hot[..., -channels:]  # a single output stands for class 1
    if name == "dice":
        found, weights = output_probabilities(outputs, name), weights[..., None]
        shared = tf.reduce_sum(weights * target * found, _VOXELS)
        both = tf.reduce_sum(weights * (target + found), _VOXELS)
        return 1 - tf.reduce_mean(tf.math.divide_no_nan(2 * shared, both))
    if name == "softmax":
        smooth = (1 - settings.smoothing) * target + settings.smoothing / channels
        losses = tf.nn.softmax_cross_entropy_with_logits(smooth, outputs)
    elif name == "bce":
        losses = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(target, outputs), -1)
    else:
        losses = tf.reduce_mean(tf.square(outputs - (target - 0.5)), -1)
    counted = tf.math.count_nonzero(weights, dtype=tf.float32)
    return tf.math.divide_no_nan(tf.reduce_sum(weights * losses), counted)


def _class_weights(settings: MaskLoss, one_hot: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    given = tf.constant(settings.class_weights or [1] * one_hot.shape[-1], tf.float32)
    if not settings.balance:
        return given
    voxels = tf.reduce_sum(one_hot * tf.cast(weights > 0, tf.float32)[..., None], _VOXELS)
    shares = tf.math.divide_no_nan(voxels, tf.reduce_sum(voxels))
    inverse = 1 / (shares + _LEAST_SHARE)
    # The mean weight is 1, so that a batch counts alike with a rare class and without it.
    return given * tf.math.divide_no_nan(inverse, tf.reduce_sum(inverse * shares))
