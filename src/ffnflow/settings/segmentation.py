"""The section `segmentation`: how each kind of model is applied to a volume."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Protocol, TypeVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from ffnflow.geometry import Blocks, Box, Vec3, VoxelSize, has_thick_sections, vec3
from ffnflow.settings.base import (
    Extent,
    Fraction,
    Listed,
    Name,
    Probability,
    Settings,
    Size,
    WindowSize,
)

S = TypeVar("S", bound=Settings)

GPU_BATCH_SIZE = 4
_LEAST_SIDE = 32  # of a block that we suggest; a smaller is mostly overlap
OF_AGGLOMERATION = {"regrow_radius", "min_recovered", "max_deleted"}


class TileSettings(Settings):
    tile: WindowSize | None = None
    """What a U-Net predicts at a time. It sets the memory, and hardly the result. Default: up to
    80 cells for the compact network. Else `label_size`, but at least 64 in y and x, or 16×256×256
    for an output of one section."""
    context: Extent | None = None
    """The image read around a tile by a U-Net with `same` padding. Default: all that can affect
    it, but up to 6 cells for the compact network. Less is faster, and may leave seams."""
    flips: Annotated[int, Field(ge=1, le=8)] = 1
    """Average the network's outputs over this many mirror images of each tile."""


class ClassSettings(TileSettings):
    probabilities: bool = False
    """Also write each class's probability."""
    blank_variance: NonNegativeFloat | None = None
    """Tiles whose grey values have at most this variance become class 0, without the network."""


class PredictionSettings(ClassSettings):
    ranks: PositiveInt = 1
    """MPI ranks that share the tiles or blocks, one for each GPU. It changes no result."""


class GraphSettings(Settings):
    """Of a way to segment that ends in fragments, and scores for merging them."""

    usual_threshold: ClassVar[float]

    threshold: Fraction | None = None

    @property
    def merges(self) -> bool:
        return True

    @property
    def threshold_or_usual(self) -> float:
        return self.usual_threshold if self.threshold is None else self.threshold


class AgglomerationSettings(GraphSettings, TileSettings):
    usual_threshold = 0.5

    method: Literal["watershed", "mutex"] = "watershed"
    """How [fragments](affinities.md#segmentation) are made of affinities."""
    seed_radius: PositiveInt = 2
    """For `watershed`: a seed is farthest from a boundary among the voxels this near."""
    per_section: bool | None = None
    """Keep each fragment to one section. Default: for thick sections."""
    merge: Literal["mean", "learnt"] = "mean"
    """The score of two regions: the mean affinity between them, or the probability that they are
    one, as [learnt](affinities.md#merging) from the training volumes."""
    threshold: Fraction | None = None
    """Regions merge while their score is above this. Default: chosen on validation, or else 0.5."""


class FloodSettings(GraphSettings):
    usual_threshold = 0.8

    seeds: Literal["3d", "per_section"] | None = None
    """Where to look for places far from an edge. Default: `per_section` for thick sections."""
    move_threshold: Probability | None = None
    """The FOV moves only to where the canvas reaches this. Default: as in training."""
    segment_threshold: Probability = 0.6
    """An object is where its canvas reaches this."""
    split_bias: bool = True
    """A voxel that fell below 0.5 may not rise again. This trades merges for splits."""
    min_segment_size: NonNegativeInt = 1000
    """Smaller objects are dropped, in voxels."""
    min_boundary_dist: Extent = (1, 1, 1)
    """A seed this near to a segment is skipped, in voxels."""
    pad: bool = True
    """Mirror the image, so that the FOV's centre can reach the border."""
    consensus: bool = False
    """Segment again in reverse order, and split wherever the two results differ."""
    agglomerate: bool = False
    """Grow each pair of neighbouring segments again, and score whether they are one."""
    regrow_radius: Extent | None = None
    """For `agglomerate`: half the box to grow in. Default: 50, but 25 across thick sections."""
    min_recovered: Fraction = 0.6
    """For `agglomerate`: each growth must cover more than this of both segments."""
    max_deleted: Fraction = 0.02
    """For `agglomerate`: one growth must take back less than this share of its voxels."""
    threshold: Fraction | None = None
    """For `agglomerate`: a pair merges if the IoU of its growths is above this. Default: the best
    on validation, or else 0.8."""

    @property
    def merges(self) -> bool:
        return self.agglomerate

    @property
    def without_last_step(self) -> "FloodSettings | None":
        """These settings less the last of filling, consensus and agglomeration, if any remain."""
        if self.agglomerate:
            return FloodSettings(**self.model_dump(exclude={"agglomerate", *OF_AGGLOMERATION}))
        return self.model_copy(update={"consensus": False}) if self.consensus else None


class FloodTrials(FloodSettings):
    """It has the keys of a candidate, and these."""

    evaluate: bool = False
    """Segment the held-out volumes, and choose the checkpoint by that in place of patches."""
    candidates: Annotated[tuple[FloodSettings, ...], Field(max_length=20)] = ()
    """Changes to try with each checkpoint, such as `[{}, {consensus: true}]`. The best on
    validation is saved with the model. Implies `evaluate`."""

    @property
    def base(self) -> FloodSettings:
        return FloodSettings(**self.model_dump(include=set(FloodSettings.model_fields)))

    @property
    def trials(self) -> tuple[FloodSettings, ...]:
        """What evaluation segments with. The candidates must have been `completed`."""
        return self.candidates or ((self.base,) if self.evaluate else ())

    def completed(self) -> "FloodTrials":
        """Give each candidate the keys that it leaves out, from this section."""
        candidates = tuple(
            self.base.model_copy(update=one.model_dump(exclude_unset=True))
            for one in self.candidates
        )
        return self.model_copy(update={"candidates": candidates})


OF_UNGUIDED_FLOODING = FloodTrials.model_fields.keys() - AgglomerationSettings.model_fields.keys()


class _Segmenting(Protocol):
    @property
    def spans_sections(self) -> bool: ...

    def usual_overlap(self, voxel_size: VoxelSize) -> Vec3: ...


class BlockSettings(Settings):
    block: WindowSize | None = None
    """What a rank segments at a time. Default: 256, but 64×512×512 for thick sections."""
    overlap: Size | None = None
    """Segmented around a block, to match it with its neighbours. Default: fov // 2 + deltas for an
    unguided FFN; else 16, and fewer thick sections."""
    batch_size: Annotated[int, Field(ge=1, le=256)] | None = None
    """The objects that an FFN advances in one batch. Default: 64 on a GPU and else 4 for a guided
    FFN. The others have a block for each: 4 on a GPU, and else 1."""

    def cut(self, box: Box, model: _Segmenting, voxel_size: VoxelSize) -> Blocks:
        size = self.block or ((64, 512, 512) if has_thick_sections(voxel_size) else (256,) * 3)
        z, y, x = self.overlap or model.usual_overlap(voxel_size)
        overlap = (z if model.spans_sections else 0, y, x)
        return Blocks(box, vec3(map(min, size, box.shape)), overlap)


def smaller_blocks(size: Vec3, voxel_size: VoxelSize) -> Iterator[Vec3]:
    """Each halves the longest side of the one before, in nm, down to 32 voxels."""
    sides = list(size)
    while axes := [axis for axis in range(3) if sides[axis] > _LEAST_SIDE]:
        longest = max(axes, key=lambda axis: sides[axis] * voxel_size[axis])
        sides[longest] = max(sides[longest] // 2, _LEAST_SIDE)
        yield vec3(sides)


class SegmentationSettings(AgglomerationSettings, FloodTrials, PredictionSettings, BlockSettings):
    """It has the keys of any run's `segmentation`, and these. Each run takes those of its task, but
    `threshold` is for affinities and guided FFNs alone."""

    runs: Annotated[tuple[Name, ...], Listed] = ()
    """FFN and affinity runs that segment each `predict` volume, [in blocks](large-volumes.md)."""
    jobs: Annotated[int, Field(ge=1, le=1000)] = 1
    """Jobs that share a volume's blocks, each with `ranks`. The result does not depend on it."""

    def overridden_by(self, own: S | None, kind: type[S]) -> S:
        """A run's `own` section, filled up with those keys of this one that its `kind` has."""
        given = own.model_dump(exclude_unset=True) if own else {}
        return kind(**self.model_dump(include=set(kind.model_fields)) | given)
