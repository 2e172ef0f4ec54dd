"""Flood-filling networks. Each maps [image, canvas] to the updated canvas, as (n, z, y, x, 1)."""

from typing import Any

import keras

from ffnflow.geometry import Vec3, vec3
from ffnflow.models.custom import call_network
from ffnflow.settings.ffn import FfnGeometry
from ffnflow.settings.networks import AnyNetwork, BuiltInNetwork, CustomNetwork, MultiscaleNetwork
from ffnflow.tasks.ffn.attention import self_attention

Tensor = Any


def build_network(settings: AnyNetwork, geometry: FfnGeometry) -> keras.Model:
    image = keras.Input((*geometry.fov, 2 if settings.membrane else 1), name="image")
    canvas = keras.Input((*geometry.canvas_fov, 1), name="canvas")
    inputs = [image, canvas]
    if isinstance(settings, CustomNetwork):
        shape = (*geometry.output_fov, 1)
        change = call_network(settings.network, inputs, settings.arguments, shape, "output_fov")
    else:
        change = _fit(_built_in(settings, image, canvas), geometry.output_fov)
    return keras.Model(inputs, _fit(canvas, geometry.output_fov) + change)


def _fit(x: Tensor, size: Vec3) -> Tensor:
    """Crop around the centre, or pad with zeros. The canvas stays float32 in mixed precision."""
    surplus = [(have - want) // 2 for have, want in zip(x.shape[1:4], size, strict=True)]
    if min(surplus) < 0:
        return keras.layers.ZeroPadding3D([-n for n in surplus], dtype=x.dtype)(x)
    return keras.layers.Cropping3D(surplus, dtype=x.dtype)(x) if any(surplus) else x


def _built_in(settings: BuiltInNetwork, image: Tensor, canvas: Tensor) -> Tensor:
    fov = vec3(image.shape[1:4])
    read = keras.ops.tanh(canvas / 2) if settings.canvas_input == "tanh" else canvas
    layers = _Layers(settings, fov)
    body = _multiscale if isinstance(settings, MultiscaleNetwork) else _standard
    features = body(keras.ops.concatenate([image, _fit(read, fov)], axis=-1), layers)
    # Zeros make an untrained network leave the canvas as it is.
    head = keras.layers.Conv3D(1, 1, kernel_initializer="zeros", name="conv_lom")
    return head(layers.activate(layers.normalise(features, "conv_lom")))


class _Layers:
    """The networks' building blocks. Layer names are keys in checkpoints, and must not change."""

    def __init__(self, settings: BuiltInNetwork, fov: Vec3) -> None:
        self.settings = settings
        self._kernel = vec3(min(size, 3) for size in fov)

    def normalise(self, x: Tensor, before: str) -> Tensor:
        options = {"name": f"{before}_norm", "gamma_initializer": keras.initializers.Constant(0.1)}
        match self.settings.norm:
            case "batch":
                return keras.layers.BatchNormalization(momentum=0.95, **options)(x)
            case "instance":
                return keras.layers.GroupNormalization(groups=-1, **options)(x)
        return x

    def activate(self, x: Tensor) -> Tensor:
        leaky = self.settings.activation == "leaky_relu"
        return keras.ops.leaky_relu(x, 0.1) if leaky else keras.ops.relu(x)

    def conv(self, x: Tensor, name: str, features: int, **options: Any) -> Tensor:
        options = {"kernel_initializer": "he_normal", **options}
        return keras.layers.Conv3D(features, self._kernel, padding="same", name=name, **options)(x)

    def residual(self, x: Tensor, name: str) -> Tensor:
        x, features = self.normalise(x, name), x.shape[-1]  # the skip carries the normalised x
        inner = self.activate(self.conv(self.activate(x), f"{name}_a", features))
        return x + self.conv(inner, f"{name}_b", features, kernel_initializer="zeros")

    def down(self, x: Tensor, name: str) -> Tensor:
        sizes = x.shape[1:4]
        # A short axis, as across thick sections, is halved only once the others have caught up.
        strides = [2 if size > 1 and 1.5 * size > max(sizes) else 1 for size in sizes]
        return self.conv(self.activate(x), name, 2 * x.shape[-1], strides=strides)

    def up(self, x: Tensor, skip: Tensor, name: str) -> Tensor:
        pairs = list(zip(x.shape[1:4], skip.shape[1:4], strict=True))
        layer = keras.layers.Conv3DTranspose(
            skip.shape[-1],
            self._kernel,
            strides=[2 if fine > coarse else 1 for coarse, fine in pairs],
            output_padding=[int(fine == 2 * coarse) for coarse, fine in pairs],
            padding="same",
            kernel_initializer="he_normal",
            name=name,
        )
        return skip + layer(self.activate(x))


def _standard(x: Tensor, layers: _Layers) -> Tensor:
    features = layers.settings.features
    x = layers.conv(layers.activate(layers.conv(x, "conv0_a", features)), "conv0_b", features)
    for block in range(1, layers.settings.depth):
        attends = block == getattr(layers.settings, "attention_block", None)
        x = self_attention(x, "attention") if attends else layers.residual(x, f"conv{block}")
    return x


def _multiscale(x: Tensor, layers: _Layers) -> Tensor:
    features = layers.settings.features
    full = layers.conv(x, "full_in", features)
    half = layers.residual(layers.down(full, "half_in"), "half_down")
    quarter = layers.down(half, "quarter_in")
    for block in range(layers.settings.depth):
        quarter = layers.residual(quarter, f"quarter{block}")
    half = layers.residual(layers.up(quarter, half, "half_from_quarter"), "half_up")
    full = layers.up(half, full, "full_from_half")
    return layers.conv(layers.activate(full), "full_out", features)
