"""The `model` of an affinity run."""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from ffnflow.errors import suggest
from ffnflow.geometry import Vec3, VoxelSize, has_thick_sections, vec3
from ffnflow.settings.base import OddSize, Point, Settings, Size
from ffnflow.settings.compact import ByDenseNetwork, CompactNetwork
from ffnflow.settings.dense import AnyUNet, CustomDenseNetwork, DenseNetwork
from ffnflow.settings.segmentation import AgglomerationSettings
from ffnflow.settings.unets import UNetLayout

NEAREST = ((-1, 0, 0), (0, -1, 0), (0, 0, -1))
_FAR = ((2, 3), (3, 9), (4, 27))  # along z, and in the plane
_FAR_OFFSETS = [offset for z, xy in _FAR for offset in ((-z, 0, 0), (0, -xy, 0), (0, 0, -xy))]
_NAMED = {"nearest": NEAREST, "long_range": (*NEAREST, *_FAR_OFFSETS)}


class Patch(Settings):
    shape: OddSize
    stride: Size = (1, 1, 1)

    def offsets(self) -> list[tuple[int, ...]]:
        axes = zip(self.shape, self.stride, strict=True)
        return list(itertools.product(*(range(-(n // 2), n // 2 + 1, step) for n, step in axes)))


def _as_offsets(value: Any) -> Any:
    """Spell out a name or a patch, so that a saved model outlives a change to their meaning."""
    if isinstance(value, str):
        if value not in _NAMED:
            raise ValueError(f"found {value!r}. {suggest(value, _NAMED)} Or list z,y,x offsets")
        return _NAMED[value]
    return Patch.model_validate(value).offsets() if isinstance(value, dict) else value


def _check_distinct(offsets: tuple[Vec3, ...]) -> tuple[Vec3, ...]:
    if len(set(offsets)) < len(offsets):
        raise ValueError(f"{list(max(offsets, key=offsets.count))} is listed twice")
    return offsets


class AffinityNetwork(DenseNetwork):
    neighborhood: Annotated[
        tuple[Point, ...],
        BeforeValidator(_as_offsets, str | Patch | tuple[Point, ...]),
        AfterValidator(_check_distinct),
    ] = NEAREST
    """A list of offsets, `nearest`, `long_range`, or a patch: `{shape: 9, stride: 1}`. With a FOV
    of one section, those that leave it are dropped."""
    foreground: bool = False
    """Add an output that tells objects from background."""

    @property
    def offsets(self) -> list[Vec3]:
        return [offset for offset in self.neighborhood if not (self.is_flat and offset[0])]

    @property
    def outputs(self) -> int:
        return len(self.offsets) + (1 if self.foreground else 0)

    @property
    def reach(self) -> Vec3:
        return vec3(max(map(abs, axis)) for axis in zip((0, 0, 0), *self.offsets, strict=True))

    @property
    def shortest(self) -> list[int]:
        """For each axis that has offsets along it, the index of the shortest."""
        offsets, found = self.offsets, []
        for axis in range(3):
            along = [i for i, offset in enumerate(offsets) if offset[axis] and offset.count(0) == 2]
            if along:
                found.append(min(along, key=lambda i: abs(offsets[i][axis])))
        return found

    @property
    def shortest_offsets(self) -> list[Vec3]:
        return [self.offsets[channel] for channel in self.shortest]

    @property
    def spans_sections(self) -> bool:
        return any(self.offsets[i][0] for i in self.shortest)

    def channels_for(self, settings: AgglomerationSettings) -> list[int]:
        return list(range(len(self.offsets))) if settings.method == "mutex" else self.shortest

    def usual_overlap(self, voxel_size: VoxelSize) -> Vec3:
        return vec3(math.ceil(16 * min(voxel_size) / size) for size in voxel_size)

    def problems_with(self, settings: AgglomerationSettings) -> Iterator[str]:
        lengths = [sum(map(abs, offset)) for offset in self.offsets]
        suits_mutex = max(lengths, default=0) > 1 and all(lengths[i] == 1 for i in self.shortest)
        if settings.method == "mutex" and not suits_mutex:
            yield (
                "segmentation.method: mutex needs nearest offsets and longer ones, as in "
                "`model.neighborhood: long_range`."
            )

    def problems(self) -> Iterator[str]:
        if not all(any(self.offsets[i][axis] for i in self.shortest) for axis in (1, 2)):
            yield (
                "model.neighborhood: segmenting needs an offset along y and one along x, such as "
                "[0, -1, 0] and [0, 0, -1]."
            )
        yield from super().problems()


class CompactAffinityNetwork(AffinityNetwork, CompactNetwork):
    """The default network."""


class AffinityUNet(AffinityNetwork, AnyUNet):
    """A U-Net with two convolutions on each level, on the way down and on the way up."""

    network: Literal["unet"] = "unet"
    """The plain U-Net."""
    features: PositiveInt = 12
    """Channels of the top level."""
    growth: PositiveInt = 3
    """Each level has this many times the channels of the one above."""
    pools: Annotated[tuple[Size, ...], Field(max_length=7)] | None = None
    """One size between each two levels. Default: two halvings, in y and x alone for a FOV of one
    section or for thick sections."""
    kernels: tuple[OddSize, ...] | None = None
    """One size for each level. Default: 3 on every axis on which the FOV has more than 1."""
    padding: Literal["same", "valid"] = "valid"
    """`valid` makes the output smaller than the FOV."""
    upsampling: Literal["transposed", "resize"] = "transposed"
    """A transposed convolution, or repeated voxels and a 1×1×1 convolution. A ReLU follows."""
    norm: Literal["none", "batch"] = "none"
    """Before the ReLU of each convolution."""

    @model_validator(mode="after")
    def _levels_agree(self) -> Self:
        layout = self._given_layout()
        found, levels = len(layout.kernels), len(layout.encoder)
        if found != levels:
            raise ValueError(f"found {found} kernels, but `pools` makes {levels} levels")
        if self.is_flat and any(pool[0] > 1 for pool in self.pools or ()):
            raise ValueError("a fov of one section needs pools of 1 along z, such as [1, 2, 2]")
        return self

    def _given_layout(self) -> UNetLayout:
        pools = ((2, 2, 2),) * 2 if self.pools is None else self.pools
        widths = [self.features * self.growth**level for level in range(len(pools) + 1)]
        encoder = tuple((width, width) for width in widths)
        kernel = (1, 3, 3) if self.is_flat else (3, 3, 3)
        return UNetLayout(
            encoder=encoder,
            kernels=self.kernels or (kernel,) * len(encoder),
            pools=pools,
            up=tuple(widths[:-1]),
            decoder=encoder[:-1],
            padding=self.padding,
            norm=self.norm,
            upsampling=self.upsampling,
            up_relu=True,
            usual_fov=(68, 68, 68) if any(pool[0] > 1 for pool in pools) else (28, 100, 100),
        )

    def resolved_for(self, voxel_size: VoxelSize | None) -> Self:
        z = 1 if self.is_flat or has_thick_sections(voxel_size) else 2
        pools = ((z, 2, 2),) * 2 if self.pools is None else self.pools
        return self.model_copy(update={"pools": pools}).resolved()


class CustomAffinityNetwork(AffinityNetwork, CustomDenseNetwork):
    """Your own network. It has `fov`, `label_size`, `neighborhood` and `foreground`, and these."""


AnyAffinityNetwork = Annotated[
    CompactAffinityNetwork | AffinityUNet | CustomAffinityNetwork, ByDenseNetwork
]
