"""Patch classifiers: one verdict for a whole patch, without a decoder."""

from typing import Any

import keras

from ffnflow.settings.mask_networks import CLASSIFIERS, PatchClassifier


def classify_patch(settings: PatchClassifier, x: Any) -> Any:
    """(n, *label_size, num_classes), the same at every voxel."""
    widths, activation = (
        CLASSIFIERS[settings.network],
        settings.activation.replace("none", "linear"),
    )
    spans = [size > 1 for size in x.shape[1:4]]  # a 2-D patch stays 2-D
    for number, width in enumerate(widths):
        kernel = [1 + 2 * (span and number < 3) for span in spans]
        if number == len(widths) - 1:
            kernel = x.shape[1:4]
        x = keras.layers.Conv3D(width, kernel, activation=activation, name=f"conv{number}")(x)
        if number < 3:
            x = keras.layers.MaxPool3D([1 + span for span in spans])(x)
    x = keras.layers.Conv3D(settings.num_classes, 1, kernel_initializer="zeros", name="head")(x)
    return keras.layers.UpSampling3D(settings.training_window.output)(x)
