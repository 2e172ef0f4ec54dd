"""The compact network: a residual U-Net that works on cells of several voxels.

No layer works at full size, and there is no normalisation, so training and prediction are the same
computation. Tensors are (n, z, y, x, channels).
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from ffnflow.geometry import Vec3, add, round_up, vec3
from ffnflow.models.unet import EMBEDDING, Tensor
from ffnflow.settings.compact import CompactNetwork

_FEWEST_FOR_WINOGRAD = 400  # cells; with fewer, transforming the kernels takes longer than it saves


def to_cells(x: Tensor, cell: Vec3) -> Tensor:
    """The voxels of each cell become its channels."""
    (*sizes, channels), (a, b, c) = x.shape[1:], cell
    z, y, width = sizes[0] // a, sizes[1] // b, sizes[2] // c
    x = keras.ops.reshape(x, (-1, z, a, y, b, width, c * channels))
    x = keras.ops.transpose(x, (0, 1, 3, 5, 2, 4, 6))
    return keras.ops.reshape(x, (-1, z, y, width, a * b * c * channels))


def to_voxels(x: Tensor, cell: Vec3) -> Tensor:
    """The inverse of `to_cells`."""
    (z, y, width, channels), (a, b, c) = x.shape[1:], cell
    x = keras.ops.reshape(x, (-1, z, y, width, a, b, channels // (a * b)))
    x = keras.ops.transpose(x, (0, 1, 4, 2, 5, 3, 6))
    return keras.ops.reshape(x, (-1, z * a, y * b, width * c, channels // (a * b * c)))


class ResidualBlock(keras.layers.Layer):
    """x + second(relu(first(relu(x)))). The second kernel starts at zero, so depth does no harm."""

    def __init__(self, kernel: Vec3, name: str) -> None:
        super().__init__(name=name)
        self._kernel = kernel

    def build(self, shape: tuple[int, ...]) -> None:
        channels = shape[-1]
        for name, start in (("first", "he_normal"), ("second", "zeros")):
            self.add_weight((*self._kernel, channels, channels), start, name=f"{name}_kernel")
            self.add_weight((channels,), "zeros", name=f"{name}_bias")

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def call(self, x: tf.Tensor) -> tf.Tensor:
        weights = [tf.identity(tf.cast(weight, x.dtype)) for weight in self.weights]
        if self._suits_winograd(x):
            from ffnflow.models.winograd_block import winograd_block

            return winograd_block(x, *weights)
        change = x
        for kernel, bias in (weights[:2], weights[2:]):
            change = tf.nn.bias_add(tf.nn.conv3d(tf.nn.relu(change), kernel, [1] * 5, "SAME"), bias)
        return x + change

    def _suits_winograd(self, x: tf.Tensor) -> bool:
        return (
            self._kernel == (3, 3, 3)
            and x.dtype == tf.float32
            and x.shape[-1] % 32 == 0  # whole vectors on every CPU
            and math.prod(x.shape[1:4]) >= _FEWEST_FOR_WINOGRAD
            and not tf.config.get_visible_devices("GPU")
            and not tf.__internal__.get_enclosing_xla_context()
        )


class CompactBuilder:
    """Applies the network. Every call shares its weights with those before, at any size.

    Layer names are keys in checkpoints and saved models, and must not change.
    """

    def __init__(self, settings: CompactNetwork, prefix: str = "") -> None:
        self._settings, self._prefix = settings, prefix
        self._layers: dict[str, keras.Layer] = {}

    def __call__(self, image: Tensor) -> Tensor:
        settings, size, skips = self._settings, vec3(image.shape[1:4]), []
        cell, pools, channels = settings.cell, settings.pools, settings.channels
        assert cell
        lacking = [a - b for a, b in zip(round_up(size, settings.stride), size, strict=True)]
        overlaps = [n if n > 1 else 0 for n in cell]  # the stem also sees half of each neighbour
        # All in one step: oneDNN fuses a padding with a convolution, and then drops that one's own.
        sides = [(n // 2, n - n // 2 + more) for n, more in zip(overlaps, lacking, strict=True)]
        x, overlapping = keras.layers.ZeroPadding3D(sides)(image), add(cell, vec3(overlaps))
        x = self._convolve(x, "stem", channels[0], overlapping, variance=2, strides=cell)
        for level, width in enumerate(channels):
            if level:
                skips.append(x)
                x = to_cells(x, pools[level - 1])
                x = self._convolve(x, f"below{level - 1}", width, 1, variance=1)
            x = self._blocks(x, f"down{level}")
        x = keras.layers.Identity(name=self._prefix + EMBEDDING)(x)
        for level, skip in reversed(list(enumerate(skips))):
            pool = pools[level]
            width = channels[level] * math.prod(pool)
            x = skip + to_voxels(self._convolve(x, f"into{level}", width, 1, variance=0.25), pool)
            x = self._blocks(x, f"up{level}")
        width = settings.outputs * math.prod(cell)
        x = to_voxels(self._convolve(keras.ops.relu(x), "head", width, 1, variance=0.01), cell)
        return keras.layers.Cropping3D([(0, n) for n in lacking])(x) if any(lacking) else x

    def _layer(self, name: str, kind: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if name not in self._layers:
            self._layers[name] = kind(*arguments, name=self._prefix + name, **options)
        return self._layers[name]

    def _convolve(
        self, x: Tensor, name: str, width: int, kernel: Any, variance: float, strides: Any = 1
    ) -> Tensor:
        """`variance` is that of the first outputs, for inputs with a variance of 1."""
        start = keras.initializers.VarianceScaling(variance)
        kind = keras.layers.Conv3D
        return self._layer(name, kind, width, kernel, strides, kernel_initializer=start)(x)

    def _blocks(self, x: Tensor, name: str) -> Tensor:
        for number in range(self._settings.blocks):
            x = self._layer(f"{name}_{number}", ResidualBlock, self._settings.kernel)(x)
        return x
