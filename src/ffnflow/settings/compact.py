"""The default network of mask and affinity runs, and the sizes that follow from it."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ffnflow.geometry import Vec3, VoxelSize, Window, even_parts, round_up, vec3
from ffnflow.settings.base import Listed, Settings, Size, chosen_by, given_value
from ffnflow.settings.dense import DenseNetwork
from ffnflow.settings.networks import network_class
from ffnflow.settings.segmentation import TileSettings

CELL_NM = 20  # about the thickness of two membranes that touch
_USUAL_CELL = (2, 2, 2)  # for an unknown voxel size
_LONGEST_CELL = 4  # voxels
_FLAT_FOV_CELLS = (1, 64, 64)
_TILE_CELLS, _FLAT_TILE_CELLS = (80, 80, 80), (1, 128, 128)
_CONTEXT_CELLS = 6

_Channels = Annotated[int, Field(ge=1, le=1024)]


class CompactNetwork(DenseNetwork):
    network: Literal["compact"] = "compact"
    """[The default network](defaults.md#the-compact-network), another built-in one, or the import
    path of your own."""
    cell: Size | None = None
    """The voxels that the first layer joins into one. Default: about 20 nm on each side."""
    channels: Annotated[tuple[_Channels, ...], Listed, Field(min_length=1, max_length=6)] = (
        32,
        64,
        96,
    )
    """Of each level. On CPUs, multiples of 32 are several times as fast."""
    blocks: Annotated[int, Field(ge=1, le=16)] = 1
    """Residual blocks on each level, on the way down and on the way up."""
    flat_pools: Annotated[int, Field(ge=0, le=5)] = 0
    """This many steps to a lower level halve only y and x, which suits very thick sections."""

    @model_validator(mode="after")
    def _cell_fits(self) -> Self:
        if self.cell and self.fov and any(map(operator.gt, self.cell, self.fov)):
            raise ValueError(f"found a cell of {list(self.cell)}; keep it within {list(self.fov)}")
        return self

    @property
    def fov_cells(self) -> Vec3:
        """Rows of 36 fill the blocks of Winograd's products on two levels."""
        return 12, 24, 36

    @property
    def kernel(self) -> Vec3:
        return (1, 3, 3) if self.is_flat else (3, 3, 3)

    @property
    def pools(self) -> list[Vec3]:
        """From each level to the next."""
        levels = range(len(self.channels) - 1)
        return [(1, 2, 2) if self.is_flat or n < self.flat_pools else (2, 2, 2) for n in levels]

    @property
    def layout(self) -> tuple[Any, ...]:
        """What decides the shapes of the weights."""
        return self.cell, self.kernel, self.pools, self.channels, self.blocks

    @property
    def stride(self) -> Vec3:
        """The voxels in one of the lowest level's."""
        return self._in_voxels(vec3(math.prod(p[axis] for p in self.pools) for axis in range(3)))

    def resolved_for(self, voxel_size: VoxelSize | None, room: Vec3 | None = None) -> Self:
        """With a cell that suits the voxels, and a FOV of at most `room`."""
        cell = self.cell or cell_for(voxel_size)
        if self.fov:
            cell = self.cell or vec3(map(min, cell, self.fov))
            return self.model_copy(update={"cell": cell}).resolved()
        if room and room[0] == 1:
            cell = self.cell or (1, *cell[1:])
        usual = _FLAT_FOV_CELLS if room and room[0] == 1 else self.fov_cells
        most = map(operator.floordiv, room, cell) if room else usual
        cells = (max(min(a, b), 1) for a, b in zip(usual, most, strict=True))
        fov = vec3(map(operator.mul, cells, cell))
        return self.model_copy(update={"cell": cell, "fov": fov}).resolved()

    def resolved(self) -> Self:
        return super().resolved() if self.cell and self.fov else self.resolved_for(None)

    def window(self, tile: Vec3 | None = None, context: Vec3 | None = None) -> Window:
        """The network's reach is far longer than the usual context, but faint beyond it."""
        output = round_up(tile or self.usual_tile, self._in_voxels((1, 1, 1)))
        context = context or self._usual_context(output)
        return Window(vec3(n + 2 * side for n, side in zip(output, context, strict=True)), output)

    def _usual_context(self, output: Vec3) -> Vec3:
        """At most as much as the middle of an example has in training."""
        usual = self._in_voxels((_CONTEXT_CELLS,) * 3)
        return vec3(min(a, b // 2) for a, b in zip(usual, self.fov or usual, strict=True))

    @property
    def usual_tile(self) -> Vec3:
        return self._in_voxels(_FLAT_TILE_CELLS if self.is_flat else _TILE_CELLS)

    def tile_for(self, shape: Vec3) -> Vec3:
        return even_parts(shape, self.usual_tile)

    def scoring_window(self, settings: TileSettings | None) -> Window:
        """A held-out volume is often thinner than the usual tile."""
        return self.window(self.fov, settings.context if settings else None)

    @property
    def weight_count(self) -> int:
        on_the_way = [*self.channels, *self.channels[:-1]]
        in_blocks = 2 * self.blocks * math.prod(self.kernel) * sum(n * n for n in on_the_way)
        steps = zip(itertools.pairwise(self.channels), self.pools, strict=True)
        return in_blocks + 2 * sum(a * b * math.prod(pool) for (a, b), pool in steps)

    @property
    def _widest(self) -> int:
        """A block's input, its two results and their copies with borders."""
        return math.ceil(7 * self.channels[0] / math.prod(self._in_voxels((1, 1, 1))))

    def _in_voxels(self, cells: Vec3) -> Vec3:
        assert self.cell, "resolved() comes first"
        return vec3(map(operator.mul, cells, self.cell))


def cell_for(voxel_size: VoxelSize | None, side_nm: float = CELL_NM) -> Vec3:
    """On each axis, the power of two that comes nearest to this length."""
    if not voxel_size or voxel_size == (1, 1, 1):  # what programs write when they know none
        return _USUAL_CELL
    powers = (max(round(math.log2(side_nm / size)), 0) for size in voxel_size)
    return vec3(min(2**power, _LONGEST_CELL) for power in powers)


def _dense_network_class(section: Any, classes: Sequence[type[Settings]]) -> type:
    """The first class is the compact network, and the second the U-Net.

    A section that names no network is of the U-Net if it has a key that only the U-Net has.
    """
    compact, unet = classes[:2]
    if given_value(section, "network") or not isinstance(section, dict):
        return network_class(section, classes)
    own = compact.model_fields.keys() - unet.model_fields.keys()
    # Stored settings lack the default name, so a U-Net is also known by its `label_size`.
    theirs = unet.model_fields.keys() - compact.model_fields.keys() | {"label_size"}
    return unet if theirs & section.keys() and not own & section.keys() else compact


ByDenseNetwork = chosen_by(_dense_network_class)
