"""What a mask network's outputs mean. They are (n, z, y, x, num_classes)."""

import tensorflow as tf

from ffnflow.settings.mask import MaskLossName


def classes_of(outputs: tf.Tensor) -> tf.Tensor:
    """uint8 (n, z, y, x). Every loss puts the threshold of a single output at 0."""
    classes = outputs[..., 0] >= 0 if outputs.shape[-1] == 1 else tf.argmax(outputs, axis=-1)
    return tf.cast(classes, tf.uint8)


def output_probabilities(outputs: tf.Tensor, loss: MaskLossName) -> tf.Tensor:
    if loss == "mse":
        return tf.clip_by_value(outputs + 0.5, 0, 1)
    independent = loss == "bce" or outputs.shape[-1] == 1
    return tf.sigmoid(outputs) if independent else tf.nn.softmax(outputs)


def class_probabilities(outputs: tf.Tensor, loss: MaskLossName) -> tf.Tensor:
    """One channel for each class, so two for a single output."""
    found = output_probabilities(outputs, loss)
    return tf.concat([1 - found, found], axis=-1) if outputs.shape[-1] == 1 else found
