"""The layout of a U-Net, the named ones, and which sizes each can take. No TensorFlow is needed."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal

from ffnflow.geometry import Vec3, vec3

Widths = tuple[tuple[int, ...], ...]  # for each level, finest first: each convolution's channels


@dataclass(frozen=True)
class UNetLayout:
    encoder: Widths
    kernels: tuple[Vec3, ...]  # for each level
    pools: tuple[Vec3, ...]  # between levels
    up: tuple[int, ...]  # channels of the transposed convolution into each level
    decoder: Widths
    head: Vec3 = (1, 1, 1)
    narrow: int = 0  # channels of one more convolution before the head
    padding: Literal["same", "valid"] = "same"
    norm: Literal["none", "batch"] = "none"
    upsampling: Literal["transposed", "resize"] = "transposed"
    up_relu: bool = False
    pads_to_skip: bool = False  # mirror-pad an upsampled map, so that pools need not divide it
    averages_z: Literal["input", "output"] | None = None
    usual_fov: Vec3 = (64, 64, 64)

    @property
    def stride(self) -> Vec3:
        """The product of the pools. Shifting the input by it shifts the output alike."""
        return vec3(math.prod(pool[axis] for pool in self.pools) for axis in range(3))

    def output_size(self, size: int, axis: int) -> int | None:
        """The output's size for this input, or None if the network cannot take it."""

        def convolved(size: int, kernel: Vec3, times: int) -> int:
            return size - (kernel[axis] - 1) * times if self.padding == "valid" else size

        if axis == 0 and self.averages_z == "input":
            size = 1
        skips = []
        for widths, kernel, pool in zip(self.encoder, self.kernels, self.pools, strict=False):
            skips.append(convolved(size, kernel, len(widths)))
            size, rest = divmod(skips[-1], pool[axis])
            if size < 1 or (rest % 2 if self.pads_to_skip else rest):
                return None
        size = convolved(size, self.kernels[-1], len(self.encoder[-1]))
        for level in reversed(range(len(self.pools))):
            if size < 1:
                return None
            size = skips[level] if self.pads_to_skip else size * self.pools[level][axis]
            size = convolved(size, self.kernels[level], len(self.decoder[level]))
        if self.narrow:
            size = convolved(size, self.kernels[0], 1)
        size = convolved(size, self.head, 1)
        if size < 1:
            return None
        return 1 if axis == 0 and self.averages_z else size

    def nearest_sizes(self, size: int, axis: int) -> tuple[int, int]:
        """The usable sizes below and above. Where none is below, the one above comes twice."""
        above = next(n for n in itertools.count(size) if self.output_size(n, axis))
        return next((n for n in range(size, 0, -1) if self.output_size(n, axis)), above), above

    def reach(self, axis: int) -> int:
        """With "same" padding, how far from an output voxel the input can still change it."""
        reach = self.head[axis] // 2 + (self.kernels[0][axis] // 2 if self.narrow else 0)
        step = 1  # between the voxels of a level
        for level, kernel in enumerate(self.kernels):
            reach += step * (kernel[axis] // 2) * len(self.encoder[level])
            if level < len(self.pools):
                pool = self.pools[level][axis]
                reach += step * (kernel[axis] // 2) * len(self.decoder[level])
                reach += step * (pool - 1) * (2 if self.pads_to_skip else 1)
                step *= pool
        return reach

    def weights(self) -> int:
        """The number of weights in the kernels, without the head's."""

        def stack(channels: int, widths: tuple[int, ...], level: int) -> int:
            pairs = itertools.pairwise((channels, *widths))
            return math.prod(self.kernels[level]) * sum(a * b for a, b in pairs)

        channels, total = 1, 0
        for level, widths in enumerate(self.encoder):
            channels, total = widths[-1], total + stack(channels, widths, level)
        for level in reversed(range(len(self.pools))):
            taps = math.prod(self.pools[level]) if self.upsampling == "transposed" else 1
            total += taps * channels * self.up[level]
            total += stack(self.encoder[level][-1] + self.up[level], self.decoder[level], level)
            channels = self.decoder[level][-1]
        return total

    def fitted_to(self, fov: Vec3) -> "UNetLayout":
        """Flatten the kernels of levels that are one voxel thick. Their outer weights would see
        only padding, never learn, and then meet real voxels in a larger tile."""
        if self.padding == "valid":
            return self
        kernels, size = [], fov
        for kernel, pool in itertools.zip_longest(self.kernels, self.pools, fillvalue=(1, 1, 1)):
            kernels.append(vec3(k if n > 1 else 1 for k, n in zip(kernel, size, strict=True)))
            size = vec3(n // p for n, p in zip(size, pool, strict=True))
        return replace(self, kernels=tuple(kernels), head=vec3(map(min, self.head, kernels[0])))

    def with_encoder(self, encoder: Widths) -> "UNetLayout":
        """Replace the encoder, and mirror it. Further levels repeat the last kernel and pool."""

        def fitted(sizes: tuple[Vec3, ...], count: int) -> tuple[Vec3, ...]:
            return (*sizes, *sizes[-1:] * count)[:count]

        return replace(
            self,
            encoder=encoder,
            kernels=fitted(self.kernels, len(encoder)),
            pools=fitted(self.pools, len(encoder) - 1),
            up=tuple(widths[-1] for widths in encoder[:-1]),
            decoder=encoder[:-1],
        )

    def scaled(self, factor: float) -> "UNetLayout":
        def scale(widths: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(max(round(width * factor), 1) for width in widths)

        encoder, decoder = tuple(map(scale, self.encoder)), tuple(map(scale, self.decoder))
        return replace(self, encoder=encoder, up=scale(self.up), decoder=decoder)


_CUBE, _FLAT = (3, 3, 3), (1, 3, 3)
_HALVE, _HALVE_FLAT = (2, 2, 2), (1, 2, 2)

_PLAIN = UNetLayout(
    encoder=((32, 64), (64, 128), (128, 256), (256, 256)),
    kernels=(_CUBE,) * 4,
    pools=(_HALVE,) * 3,
    up=(128, 256, 512),
    decoder=((64, 64), (128, 128), (256, 256)),
    head=_CUBE,
)
_2D = replace(
    _PLAIN, kernels=(_FLAT,) * 4, pools=(_HALVE_FLAT,) * 3, head=_FLAT, usual_fov=(1, 128, 128)
)
_THICK = replace(
    _PLAIN,
    kernels=(_FLAT, _FLAT, _CUBE, _CUBE),
    pools=(_HALVE_FLAT, _HALVE_FLAT, _HALVE),
    head=_FLAT,
    norm="batch",
    usual_fov=(12, 128, 128),
)
_THICK_WIDE = replace(_THICK, encoder=(*_PLAIN.encoder[:3], (256, 512)))
_DTU = UNetLayout(
    encoder=((12, 12), (72, 72), (432, 432), (2592, 2592)),
    kernels=_THICK.kernels,
    pools=(_FLAT, _FLAT, _CUBE),
    up=(12, 72, 432),
    decoder=((12,), (72,), (432,)),
    usual_fov=(12, 135, 135),
)

PRESETS = {
    "unet": _PLAIN,
    "unet_with_bn": replace(_PLAIN, norm="batch"),
    "unet_with_bn_v2": replace(_PLAIN, norm="batch", head=(1, 1, 1)),
    "unet_2d": replace(_2D, averages_z="input"),
    "unet_with_bn_noniso": _THICK,
    "unet_with_bn_noniso_v2": replace(_THICK, head=(1, 1, 1)),
    "unet_with_bn_noniso_keras": _THICK_WIDE,
    "unet_noniso_keras": replace(_THICK_WIDE, norm="none"),
    "shallow_z_unet": replace(
        _THICK_WIDE, pools=_2D.pools, averages_z="output", usual_fov=(5, 128, 128)
    ),
    "pseudo_2d_unet": replace(
        _2D.with_encoder(tuple((64 << level,) * 2 for level in range(5))), head=(1, 1, 1), narrow=2
    ),
    "unet_dtu_2": _DTU,
    "unet_dtu_2_pad_concat": replace(_DTU, pads_to_skip=True, usual_fov=(12, 128, 128)),
}
