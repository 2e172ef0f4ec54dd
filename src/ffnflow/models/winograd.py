"""The standard FFN on CPUs, from layers by Winograd's method."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ffnflow.geometry import Box, Vec3
from ffnflow.io.documents import Arrays
from ffnflow.models.winograd_layer import Scratch, bordered, convolve, transformed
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
        self._model, self._weights, self._pool = model, weights, ThreadPoolExecutor(threads)
        self._slope = 0.1 if model.activation == "leaky_relu" else 0.0
        self._inside = Box.of_shape(fov).shift((1, 1, 1)).slices
        self._input, self._inner, self._state = (bordered(fov, model.features) for _ in range(3))
        self._shares = [
            (slabs, Scratch.of(self._state))
            for slabs in np.array_split(np.arange(0, fov[0], 3), threads)
        ]
        self._layers = {
            name: (transformed(weights[f"{name}/kernel"]), np.array(weights[f"{name}/bias"]))
            for name in (f"conv{block}_{part}" for block in range(model.depth) for part in "ab")
        }

    def __call__(self, image: np.ndarray, canvas: np.ndarray) -> np.ndarray:
        model, slope = self._model, self._slope
        read = np.tanh(canvas / 2) if model.canvas_input == "tanh" else canvas
        given = np.concatenate([image, read[..., None]], axis=-1)
        self._input[self._inside][..., : given.shape[-1]] = given
        self._convolve("conv0_a", self._input, 1.0, self._inner, adds=False)
        self._convolve("conv0_b", self._inner, slope, self._state, adds=False)
        for block in range(1, model.depth):
            self._convolve(f"conv{block}_a", self._state, slope, self._inner, adds=False)
            self._convolve(f"conv{block}_b", self._inner, slope, self._state, adds=True)
        state = self._state[self._inside]
        head = np.maximum(state, slope * state) @ self._weights["conv_lom/kernel"].ravel()
        return canvas + head + self._weights["conv_lom/bias"]

    def _convolve(
        self, layer: str, source: np.ndarray, slope: float, target: np.ndarray, adds: bool
    ) -> None:
        arguments = source, slope, *self._layers[layer], target[self._inside], adds
        first, *others = self._shares
        running = [self._pool.submit(convolve, *arguments, *share) for share in others]
        convolve(*arguments, *first)
        for one in running:
            one.result()
