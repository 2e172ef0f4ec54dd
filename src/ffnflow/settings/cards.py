"""A saved model's card: all but its weights."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from ffnflow.geometry import VoxelSize
from ffnflow.settings.affinity_networks import AnyAffinityNetwork
from ffnflow.settings.base import Settings
from ffnflow.settings.ffn import FfnGeometry, FfnRun, Thresholds, flood_problems
from ffnflow.settings.mask import MaskLossName
from ffnflow.settings.mask_networks import AnyMaskNetwork
from ffnflow.settings.networks import AnyNetwork
from ffnflow.settings.segmentation import AgglomerationSettings, ClassSettings, FloodSettings


class Scale(Settings):
    """A network sees (value − mean) / stddev."""

    mean: float
    stddev: float


class Normalisation(Scale):
    per_volume: bool  # each volume was scaled by its own statistics; these are their averages
    equalised: bool = False  # the training images went through CLAHE
    grey: Scale | None = None  # of their tissue, as it was measured
    voxel_sizes: tuple[VoxelSize, ...] = ()  # of them all, if they differed


class _Card(Settings):
    voxel_size: VoxelSize | None
    normalisation: Normalisation
    step: int = 0

    def problems(self) -> Iterator[str]:
        """Of its `segmentation`, which a command may have changed."""
        return iter(())


class FfnCard(_Card):
    task: Literal["ffn"]
    model: AnyNetwork
    thresholds: Thresholds
    segmentation: FloodSettings = FloodSettings()

    @property
    def geometry(self) -> FfnGeometry:
        return FfnRun(model=self.model).geometry

    def problems(self) -> Iterator[str]:
        return flood_problems(self.segmentation, self.thresholds, self.model)


class MaskCard(_Card):
    task: Literal["mask"]
    model: AnyMaskNetwork
    loss: MaskLossName  # says what the outputs mean
    segmentation: ClassSettings = ClassSettings()


class AffinityCard(_Card):
    task: Literal["affinity"]
    model: AnyAffinityNetwork
    segmentation: AgglomerationSettings

    def problems(self) -> Iterator[str]:
        return self.model.problems_with(self.segmentation)


DenseCard = MaskCard | AffinityCard
SegmentingCard = FfnCard | AffinityCard
ModelCard = FfnCard | DenseCard
AnyCard = Annotated[ModelCard, Field(discriminator="task")]
