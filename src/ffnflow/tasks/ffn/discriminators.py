"""Networks that tell true masks from predicted ones. Each maps (n, z, y, x, 1) to a logit."""

from typing import Any

import keras

from ffnflow.geometry import Vec3
from ffnflow.tasks.ffn.spectral import SpectralConv3D


def build_discriminator(size: Vec3, patchgan: bool, spectral: bool) -> keras.Model:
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
