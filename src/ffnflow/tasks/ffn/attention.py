"""Self-attention over the whole field of view."""

from typing import Any

import keras
from keras import ops

from ffnflow.tasks.ffn.spectral import SpectralConv3D


class _Gate(keras.layers.Layer):
    """A learnt factor that starts at 0, so that attention fades in."""

    def build(self, _: Any) -> None:
        self.gamma = self.add_weight(shape=(), initializer="zeros", name="gamma")

    def call(self, x: Any) -> Any:
        return self.gamma * x


def self_attention(x: Any, name: str) -> Any:
    """x + γ·attention(x), for (n, z, y, x, channels)."""
    *size, channels = x.shape[1:]

    def project(source: Any, role: str, features: int) -> Any:
        return SpectralConv3D(max(features, 1), 1, name=f"{name}_{role}")(source)

    def pooled(source: Any) -> Any:
        return keras.layers.MaxPool3D((1, 2, 2), padding="same")(source)

    def as_rows(source: Any) -> Any:
        return keras.layers.Reshape((-1, source.shape[-1]))(source)

    queries = as_rows(project(x, "query", channels // 8))
    keys = as_rows(pooled(project(x, "key", channels // 8)))
    values = as_rows(pooled(project(x, "value", channels // 2)))
    attention = ops.softmax(ops.matmul(queries, ops.transpose(keys, (0, 2, 1))))
    attended = keras.layers.Reshape((*size, values.shape[-1]))(ops.matmul(attention, values))
    return x + _Gate(name=f"{name}_gate")(project(attended, "output", channels))
