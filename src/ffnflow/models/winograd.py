"""The standard FFN on CPUs, from layers by Winograd's method.

Layer n reads volume n and writes volume n + 1. An odd one ends a block, and adds volume n − 1.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ffnflow.artifacts.documents import Arrays
from ffnflow.geometry import Box, Vec3
from ffnflow.models import winograd_layer as layer
from ffnflow.models.winograd_layer import Array, Output
from ffnflow.settings.networks import AnyNetwork, StandardNetwork


def suits(model: AnyNetwork) -> bool:
    return (
        isinstance(model, StandardNetwork)
        and model.norm == "none"
        and model.features % 32 == 0  # whole vectors on every CPU
        and min(model.fov or [0]) >= 9
        and {model.canvas_fov, model.output_fov} <= {None, model.fov}
    )


class WinogradNetwork:
    """Maps one image (z, y, x, channels) and canvas (z, y, x) to the new canvas."""

    def __init__(self, model: StandardNetwork, fov: Vec3, weights: Arrays, threads: int) -> None:
        self._model, self._fov, self._pool = model, fov, ThreadPoolExecutor(threads)
        self._names = [f"conv{block}_{part}" for block in range(model.depth) for part in "ab"]
        self._slope = 0.1 if model.activation == "leaky_relu" else 0.0
        self._inside = Box.of_shape(fov).shift((1, 1, 1)).slices
        given, self._inner, self._state = (self._volume() for _ in range(3))
        self._reused = [given, *[self._inner, self._state] * model.depth]
        self._shares = [
            (slabs, layer.Scratch.of(given))
            for slabs in np.array_split(np.arange(0, fov[0], 3), threads)
        ]
        self.load(weights)

    def load(self, weights: Arrays) -> None:
        self._weights = {name: np.array(array) for name, array in weights.items()}
        self._kernels = [layer.transformed(weights[f"{name}/kernel"]) for name in self._names]

    def new_trace(self) -> list[Array]:
        """Room for the output of every layer of one pass."""
        return [self._volume() for _ in self._reused]

    def __call__(self, image: Array, canvas: Array, trace: Sequence[Array] = ()) -> Array:
        volumes = trace or self._reused
        read = np.tanh(canvas / 2) if self._model.canvas_input == "tanh" else canvas
        given = np.concatenate([image, read[..., None]], axis=-1)
        volumes[0][self._inside][..., : given.shape[-1]] = given
        for n, name in enumerate(self._names):
            bias, adds = self._weights[f"{name}/bias"], n > 1 and n % 2 == 1
            out = Output(volumes[n + 1], bias, volumes[n - 1], adds, volumes[n], gate_slope=1.0)
            self._convolve(volumes[n], self._slope_before(n), self._kernels[n], out)
        head = self._activated(volumes[-1]) @ self._weights["conv_lom/kernel"].ravel()
        return canvas + head + self._weights["conv_lom/bias"]

    def gradients(self, traces: Sequence[Sequence[Array]], of_canvases: Array) -> Arrays:
        """Of the weights, summed over some passes, given those of their new canvases."""
        total = {name: np.zeros_like(array) for name, array in self._weights.items()}
        backwards = {
            n: layer.transformed(layer.reversed_kernel(self._weights[f"{name}/kernel"]))
            for n, name in enumerate(self._names)
            if n  # the input needs no gradient
        }
        no_bias = layer.zeros(self._model.features)
        for trace, of_canvas in zip(traces, of_canvases, strict=True):
            self._start_backwards(trace[-1], of_canvas, total)
            of_output, of_source = self._state, self._inner
            for n in reversed(range(len(self._names))):
                self._add_gradients(n, trace[n], of_output, total)
                if n:
                    out = Output(of_source, no_bias, of_source, n % 2 == 0, trace[n], self._slope)
                    self._convolve(of_output, 1.0, backwards[n], out)
                of_output, of_source = of_source, of_output
        return total

    def _start_backwards(self, state: Array, of_canvas: Array, total: Arrays) -> None:
        total["conv_lom/bias"] += of_canvas.sum()
        of_head = np.tensordot(of_canvas, self._activated(state), 3)
        total["conv_lom/kernel"][0, 0, 0, :, 0] += of_head
        head, of_state = self._weights["conv_lom/kernel"].ravel(), self._state[self._inside]
        np.multiply(of_canvas[..., None], head, out=of_state)
        of_state *= np.maximum(state[self._inside] > 0, np.float32(self._slope))

    def _add_gradients(self, n: int, source: Array, of_output: Array, total: Arrays) -> None:
        def correlate(*share: Any) -> Array:
            sums = layer.zeros(*self._kernels[n].shape)
            layer.correlate(source, self._slope_before(n), of_output, sums, *share)
            return sums

        kernel, bias = (total[f"{self._names[n]}/{kind}"] for kind in ("kernel", "bias"))
        for sums in self._in_threads(correlate):
            kernel += layer.kernel_gradient(sums)[..., : kernel.shape[3], :]
        rows = of_output.reshape(-1, len(bias))
        bias += np.ones(len(rows), np.float32) @ rows  # several times as fast as sum()

    def _convolve(self, source: Array, slope: float, kernel: Array, out: Output) -> None:
        self._in_threads(
            lambda *share: layer.convolve(source, slope, kernel, out, self._fov, *share)
        )

    def _in_threads(self, work: Callable[..., Any]) -> list[Any]:
        first, *others = self._shares
        running = [self._pool.submit(work, *share) for share in others]
        return [work(*first), *(one.result() for one in running)]

    def _slope_before(self, n: int) -> float:
        return self._slope if n else 1.0

    def _activated(self, volume: Array) -> Array:
        inside = volume[self._inside]
        return np.maximum(inside, self._slope * inside if self._slope else 0)

    def _volume(self) -> Array:
        return layer.bordered(self._fov, self._model.features)
