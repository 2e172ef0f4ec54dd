"""The one U-Net builder. Tensors are (n, z, y, x, channels)."""

from collections.abc import Callable
from typing import Any

import keras

from ffnflow.geometry import Vec3, vec3
from ffnflow.settings.unets import UNetLayout

Tensor = Any

EMBEDDING = "embedding"  # the name of the layer that ends an encoder


def crop(x: Tensor, size: Vec3) -> Tensor:
    """Keep the middle. Of an odd surplus, the far side loses more."""
    surplus = [have - want for have, want in zip(x.shape[1:4], size, strict=True)]
    sides = [(n // 2, n - n // 2) for n in surplus]
    return keras.layers.Cropping3D(sides)(x) if any(surplus) else x


class UNetBuilder:
    """Applies a U-Net. Every call shares its weights with those before, at any size.

    Layer names are keys in checkpoints and saved models, and must not change.
    """

    def __init__(self, layout: UNetLayout, outputs: int) -> None:
        self._layout, self._outputs = layout, outputs
        self._layers: dict[str, keras.Layer] = {}

    def __call__(self, x: Tensor) -> Tensor:
        layout, skips = self._layout, []
        if layout.averages_z == "input":
            x = keras.ops.mean(x, axis=1, keepdims=True)
        for level, widths in enumerate(layout.encoder):
            x = self._stack(x, f"down{level}", widths, layout.kernels[level])
            if level < len(layout.pools):
                skips.append(x)
                # In mixed precision too, because CPUs cannot pool float16.
                x = keras.layers.MaxPool3D(layout.pools[level], dtype="float32")(x)
        x = keras.layers.Identity(name=EMBEDDING)(x)
        for level, skip in reversed(list(enumerate(skips))):
            x = self._upsample(x, level)
            if layout.pads_to_skip:
                rest = [(a - b) // 2 for a, b in zip(skip.shape[1:4], x.shape[1:4], strict=True)]
                x = keras.ops.pad(x, [(n, n) for n in (0, *rest, 0)], "symmetric")
            x = keras.ops.concatenate([crop(skip, vec3(x.shape[1:4])), x], axis=-1)
            x = self._stack(x, f"up{level}", layout.decoder[level], layout.kernels[level])
        if layout.narrow:
            x = self._stack(x, "narrow", (layout.narrow,), layout.kernels[0])
        # From zeros, every weight would take the commoner class's sign and never find the other.
        start = "glorot_uniform"
        x = self._convolve(x, "head", self._outputs, layout.head, kernel_initializer=start)
        return keras.ops.mean(x, axis=1, keepdims=True) if layout.averages_z == "output" else x

    def _layer(self, name: str, kind: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if name not in self._layers:
            self._layers[name] = kind(*arguments, name=name, **options)
        return self._layers[name]

    def _convolve(self, x: Tensor, name: str, width: int, kernel: Vec3, **options: Any) -> Tensor:
        options = {"padding": self._layout.padding, "kernel_initializer": "he_normal", **options}
        return self._layer(name, keras.layers.Conv3D, width, kernel, **options)(x)

    def _upsample(self, x: Tensor, level: int) -> Tensor:
        layout, name = self._layout, f"into{level}"
        width, pool = layout.up[level], layout.pools[level]
        if layout.upsampling == "resize":  # the convolution comes first, where it is cheaper
            x = keras.layers.UpSampling3D(pool)(self._convolve(x, name, width, (1, 1, 1)))
        else:
            x = self._layer(name, keras.layers.Conv3DTranspose, width, pool, strides=pool)(x)
        return keras.ops.relu(x) if layout.up_relu else x

    def _stack(self, x: Tensor, name: str, widths: tuple[int, ...], kernel: Vec3) -> Tensor:
        normalises = self._layout.norm == "batch"
        for number, width in enumerate(widths):
            x = self._convolve(x, f"{name}_{number}", width, kernel, use_bias=not normalises)
            if normalises:
                norm = keras.layers.BatchNormalization
                x = self._layer(f"{name}_{number}_norm", norm, momentum=0.95)(x)
            x = keras.ops.relu(x)
        return x
