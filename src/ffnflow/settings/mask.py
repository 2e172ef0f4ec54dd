"""The settings of a run with `task: mask`."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, model_validator

from ffnflow.geometry import Vec3, VoxelSize, vec3
from ffnflow.settings.augment import Augment, Elastic
from ffnflow.settings.base import Extent, Fraction, Listed, Samples, Settings
from ffnflow.settings.mask_networks import AnyMaskNetwork, CompactMaskNetwork
from ffnflow.settings.segmentation import PredictionSettings
from ffnflow.settings.training import DenseOptimizer, RunSettings, Sampling

MaskLossName = Literal["softmax", "bce", "mse", "dice"]


def _check_diamond(radius: Vec3) -> Vec3:
    if radius[1] != radius[2]:
        raise ValueError(f"found {list(radius)}; y and x are the radius of one diamond, so equal")
    return radius


class MaskLoss(Settings):
    name: MaskLossName | None = None
    """[Masks](masks.md#losses) has the formulas. Default: `bce` for one output, else `softmax`."""
    smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """For `softmax`: the share of the target that is spread over all classes."""
    class_weights: Annotated[tuple[NonNegativeFloat, ...], Listed] | None = None
    """A weight for the voxels of each class, such as `[1, 100]`."""
    balance: bool = False
    """Give each class in a worker's batch the same total weight."""


class SparseDraw(Settings):
    samples: Samples = 100_000
    """For `sparse`: centres from each volume."""
    true_ratio: Fraction = 0.8
    """For `sparse`: the share of them that lies near the mask."""


class MaskSampling(SparseDraw, Sampling):
    policy: Literal["balanced", "sparse"] = "balanced"
    """Centre equally many examples on each class, or most of them near labels above 0."""
    radius: Annotated[Extent, AfterValidator(_check_diamond)] = (6, 40, 40)
    """For `sparse`: what counts as near. A diamond in the plane, then ± this many sections."""


class MaskAugment(Augment):
    """It has the keys of any `augment`, and this."""

    rotation: bool = False
    """Turn each example about z by a random angle. Except with the compact network, it then needs
    its diagonal in y and x."""

    @model_validator(mode="after")
    def _rotates_once(self) -> Self:
        if self.rotation and self.elastic and any(self.elastic.rotation):
            raise ValueError("`rotation` takes every angle, so leave out it or elastic.rotation")
        return self

    @property
    def deformation(self) -> Elastic | None:
        if not self.rotation:
            return self.elastic
        return (self.elastic or Elastic()).model_copy(update={"rotation": (0, 360)})


@dataclass(frozen=True)
class MaskGeometry:
    fov: Vec3
    label_size: Vec3
    needs_diagonal: bool

    @property
    def patch(self) -> Vec3:
        """What must lie in the volume. Its middle is that of the FOV."""
        z, y, x = self.fov
        if not self.needs_diagonal:
            return self.fov
        diagonal = math.ceil(math.hypot(y - 1, x - 1)) + 1
        return z, diagonal + (diagonal - y) % 2, diagonal + (diagonal - x) % 2

    @property
    def margin(self) -> Vec3:
        """The image needed round a centre. An even size overhangs by a voxel, which is mirrored."""
        return vec3((size - 1) // 2 for size in self.patch)

    def axis_kinds(self, voxel_size: VoxelSize | None) -> list[tuple[float, ...]]:
        return list(zip(self.fov, self.label_size, voxel_size or (1, 1, 1), strict=True))


class MaskRun(RunSettings):
    has_one_scale: ClassVar[bool] = True
    labels_are_classes: ClassVar[bool] = True

    task: Literal["mask"]
    """A class for each voxel."""
    model: AnyMaskNetwork = CompactMaskNetwork()
    loss: MaskLoss = MaskLoss()
    optimizer: DenseOptimizer = DenseOptimizer()
    sampling: MaskSampling = MaskSampling()
    augment: MaskAugment = MaskAugment()
    segmentation: PredictionSettings | None = None
    """Keys of the top-level `segmentation` to override for this run."""

    @property
    def geometry(self) -> MaskGeometry:
        window = self.model.training_window
        # Room to turn so wide a FOV would leave few centres, so its corners may overhang.
        may_overhang = isinstance(self.model, CompactMaskNetwork)
        return MaskGeometry(window.input, window.output, self.augment.rotation and not may_overhang)

    @property
    def loss_name(self) -> MaskLossName:
        return self.loss.name or ("bce" if self.model.num_classes == 1 else "softmax")

    def resolved(self) -> Self:
        return self.model_copy(update={"model": self.model.resolved()})
