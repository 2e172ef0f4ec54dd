"""The `model` of a mask run, and the sizes that follow from it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ffnflow.geometry import Vec3, vec3
from ffnflow.settings.base import Listed, OddSize, Size
from ffnflow.settings.compact import ByDenseNetwork, CompactNetwork
from ffnflow.settings.dense import AnyUNet, CustomDenseNetwork, DenseNetwork
from ffnflow.settings.unets import PRESETS, UNetLayout

# The channels of the three pooled convolutions, then of the layers after them.
CLASSIFIERS = {"conv_pool_model": (32, 32, 32, 512), "tissue_model": (64, 64, 64, 16, 512)}
_FEW_SECTIONS = 4
_SMALLEST_PATCH = 22  # three times, lose 2 and halve
_Channels = Annotated[tuple[PositiveInt, ...], Listed, Field(min_length=1)]


class MaskNetwork(DenseNetwork):
    num_classes: Annotated[int, Field(ge=1, le=255)] = 1
    """Labels run from 0 to this − 1. With 1 they are 0 or 1, and the network has one output."""

    @property
    def outputs(self) -> int:
        return self.num_classes

    @property
    def classes(self) -> int:
        return max(self.num_classes, 2)


class CompactMaskNetwork(MaskNetwork, CompactNetwork):
    """The default network."""

    @property
    def fov_cells(self) -> Vec3:
        """y and x are swapped only if they are of one size."""
        return (_FEW_SECTIONS, 52, 52) if self.flat_pools else (8, 36, 36)

    def _usual_context(self, output: Vec3) -> Vec3:
        """Very thick sections say little of each other, and mirrored ones mislead the network."""
        z, y, x = super()._usual_context(output)
        if self.flat_pools:
            z = min(z, max(math.ceil((_FEW_SECTIONS - output[0]) / 2), 0))
        return z, y, x


class UNet(MaskNetwork, AnyUNet):
    """A U-Net. The keys after `network` change the named one."""

    network: Literal[tuple(PRESETS)] = "unet"  # type: ignore[valid-type]
    """[A U-Net or a patch classifier](masks.md#networks)."""
    width: PositiveFloat = 1
    """Multiplies the channels of every layer."""
    encoder: Annotated[tuple[_Channels, ...], Field(min_length=1, max_length=8)] | None = None
    """For each level, the channels of its convolutions, such as `[[16, 16], [32, 32]]`. The
    decoder then mirrors it."""
    kernels: tuple[OddSize, ...] | None = None
    """One size for each level."""
    pools: tuple[Size, ...] | None = None
    """One size between each two levels."""
    padding: Literal["same", "valid"] = "same"
    """`valid` makes the output smaller than the FOV."""
    norm: Literal["none", "batch"] | None = None
    """Before each ReLU. Default: as in the named network."""

    @model_validator(mode="after")
    def _levels_agree(self) -> Self:
        layout = self._given_layout()
        levels = len(layout.encoder)
        if (len(layout.kernels), len(layout.pools)) != (levels, levels - 1):
            raise ValueError(
                f"found {len(layout.kernels)} kernels and {len(layout.pools)} pools, but "
                f"{levels} levels need {levels} and {levels - 1}; `encoder` sets the levels"
            )
        flat = all(size[0] == 1 for size in (*layout.kernels, *layout.pools))
        if layout.averages_z == "input" and not flat:
            raise ValueError(f"{self.network} is 2-D, so kernels and pools must be 1 along z")
        return self

    def _given_layout(self) -> UNetLayout:
        layout = PRESETS[self.network]
        if self.encoder:
            layout = layout.with_encoder(self.encoder)
        kernels = self.kernels or layout.kernels
        return replace(
            layout.scaled(self.width),
            kernels=kernels,
            head=vec3(map(min, layout.head, kernels[0])),
            pools=layout.pools if self.pools is None else self.pools,
            padding=self.padding,
            norm=self.norm or layout.norm,
            pads_to_skip=layout.pads_to_skip and self.padding == "same",
        )


class PatchClassifier(MaskNetwork):
    """One class for the whole `label_size`, which defaults to one voxel. It has the first three
    keys above, and these."""

    adjustable: ClassVar[set[str]] = {"label_size"}

    network: Literal["conv_pool_model", "tissue_model"]
    """Three unpadded convolutions with pools, then layers that see the whole patch."""
    activation: Literal["none", "relu"] = "none"
    """The originals have none."""

    def problems(self) -> Iterator[str]:
        fov = self.training_window.input
        usable = vec3(size if size == 1 else max(size, _SMALLEST_PATCH) for size in fov)
        if usable != fov:
            yield f"model.fov: {self.network} cannot take {list(fov)}. Use {list(usable)}."
        yield from super().problems()

    def _label_size(self, fov: Vec3) -> Vec3:
        return self.label_size or (1, 1, 1)


class CustomMaskNetwork(MaskNetwork, CustomDenseNetwork):
    """Your own network. It has `fov`, `label_size` and `num_classes`, and these."""


AnyMaskNetwork = Annotated[
    CompactMaskNetwork | UNet | PatchClassifier | CustomMaskNetwork, ByDenseNetwork
]
