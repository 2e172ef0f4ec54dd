"""Losses on a mask. Tensors are (n, z, y, x, 1); all but cross-entropy compare probabilities."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from scipy.ndimage import distance_transform_edt

from ffnflow.settings.losses import LossSettings


def cross_entropy(logits: tf.Tensor, target: tf.Tensor, weights: tf.Tensor | float) -> tf.Tensor:
    return tf.reduce_mean(weights * tf.nn.sigmoid_cross_entropy_with_logits(target, logits))


def probabilities(logits: tf.Tensor, target: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """The sigmoid, or the target where the truth is unknown, so that no gradient passes there."""
    return tf.where(weights > 0, tf.sigmoid(logits), target)


def mask_loss(
    settings: LossSettings,
    logits: tf.Tensor,
    target: tf.Tensor,
    weights: tf.Tensor,
    step: tf.Tensor,
) -> tf.Tensor:
    if settings.name == "sigmoid_pixelwise":
        return cross_entropy(logits, target, weights)
    output = probabilities(logits, target, weights)
    share = tf.maximum(1 - settings.alpha * step, 0.01)  # of cross-entropy, which fades out
    match settings.name:
        case "l1":
            return tf.reduce_mean(weights * abs(target - output))
        case "l1_continuity":
            return cross_entropy(logits, target, weights) + settings.weight * _roughness(output)
        case "ssim":
            similarity = tf.reduce_mean(tf.image.ssim(_sections(output), _sections(target), 1))
            return share * cross_entropy(logits, target, weights) - (1 - share) * similarity
        case "ms_ssim":
            images = _sections(_without_nan_gradients(output)), _sections(target)
            return -tf.reduce_mean(tf.image.ssim_multiscale(*images, 1, [1 / 3] * 3, filter_size=4))
        case "boundary":
            distant = tf.reduce_mean(output * _for_each_example(signed_distances, target))
            return share * cross_entropy(logits, target, weights) + (1 - share) * distant
        case "ot":
            return _transport(output, target, settings.ot_iterations)
    raise ValueError(f"{settings.name} needs an adversary")


def _sections(masks: tf.Tensor) -> tf.Tensor:
    return tf.reshape(masks, [-1, *masks.shape[2:]])


def _roughness(output: tf.Tensor) -> tf.Tensor:
    along_y = abs(output[:, :, 1:] - output[:, :, :-1])
    along_x = abs(output[:, :, :, 1:] - output[:, :, :, :-1])
    return (tf.reduce_sum(along_y) + tf.reduce_sum(along_x)) / tf.cast(tf.size(output), "float32")


@tf.custom_gradient
def _without_nan_gradients(x: tf.Tensor) -> Any:
    """x, with NaN gradients set to 0. They are 0·∞, where MS-SSIM clamps a negative score."""
    return x, lambda gradient: tf.where(tf.math.is_nan(gradient), 0.0, gradient)


def _for_each_example(function: Callable[..., np.ndarray], *masks: tf.Tensor) -> tf.Tensor:
    """Apply a NumPy function of (z, y, x) arrays. The result is a constant to the gradient."""

    def on_batch(*batches: np.ndarray) -> np.ndarray:
        examples = zip(*(batch[..., 0] for batch in batches), strict=True)
        return np.stack([function(*example) for example in examples])[..., None].astype(np.float32)

    result = tf.numpy_function(on_batch, list(map(tf.stop_gradient, masks)), tf.float32)
    return tf.ensure_shape(result, masks[0].shape)


def _diagonal(shape: tuple[int, ...]) -> float:
    return math.hypot(*(size for size in shape if size > 1))


def signed_distances(target: np.ndarray) -> np.ndarray:
    """Positive outside the object, and at most 0 inside. Without a boundary, 0."""
    inside = target > 0.5
    if inside.all() or not inside.any():
        return np.zeros(target.shape)
    depth, distance = distance_transform_edt(inside), distance_transform_edt(~inside)
    return np.where(inside, 1 - depth, distance) / _diagonal(target.shape)


def _transport(output: tf.Tensor, target: tf.Tensor, iterations: int) -> tf.Tensor:
    """The earth mover's distance between the masks as distributions, over the FOV's diagonal.

    That is blind to how much of the FOV a mask fills, so the difference of their means is added.
    """
    axes = (1, 2, 3, 4)
    sums = [tf.reduce_sum(mask, axes, keepdims=True) + 1e-12 for mask in (output, target)]
    surplus = output / sums[0] - target / sums[1]
    # By duality the distance is Σ potential·surplus, and the potential is its gradient.
    potential = _for_each_example(lambda one: _potential(one, iterations), surplus)
    masses = abs(tf.reduce_mean(output - target, axes))
    return tf.reduce_mean(tf.reduce_sum(potential * surplus, axes) + masses)


def _potential(surplus: np.ndarray, iterations: int) -> np.ndarray:
    """The transport's dual solution. Shared mass stays put, which keeps the problem small."""
    import ot

    sources, sinks, potential = surplus > 0, surplus < 0, np.zeros(surplus.shape)
    if sources.any() and sinks.any():
        places = (np.argwhere(side).astype(float) for side in (sources, sinks))
        costs = ot.dist(*places, metric="euclidean") / _diagonal(surplus.shape)
        supply, demand = surplus[sources].astype(float), -surplus[sinks].astype(float)
        _, duals = ot.emd(supply / supply.sum(), demand / demand.sum(), costs, iterations, log=True)
        potential[sources], potential[sinks] = duals["u"], -duals["v"]
    return potential
