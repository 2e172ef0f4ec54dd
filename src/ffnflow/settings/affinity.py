"""The settings of a run with `task: affinity`."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from ffnflow.geometry import Box, Vec3, VoxelSize, Window, add, negate, vec3
from ffnflow.settings.affinity_networks import AnyAffinityNetwork, CompactAffinityNetwork
from ffnflow.settings.augment import Augment
from ffnflow.settings.base import Extent, Fraction, Name, Settings
from ffnflow.settings.segmentation import AgglomerationSettings
from ffnflow.settings.training import (
    DenseOptimizer,
    RecordSettings,
    RunSettings,
    Sampling,
)
from ffnflow.settings.volumes import VolumeSource

_UNLIMITED = 10**6  # voxels, beyond any window


def _as_padding(value: Any) -> Any:
    return _UNLIMITED if value == "unlimited" else value


class AffinitySampling(Sampling):
    pad: Annotated[Extent, BeforeValidator(_as_padding, Extent | int | str)] = (0, 0, 0)
    """How far the image of an example may overhang its volume: voxels, or `unlimited`. The output
    always lies in the labels, and padding has no loss."""
    pad_mode: Literal["reflect", "constant"] = "reflect"
    """The mirror image, as in prediction, or zeros."""
    probabilities: dict[Name, PositiveFloat] = {}
    """The odds of each training volume, by name. One that is not listed has 1."""
    min_labelled: Fraction = 0
    """Draw again until this share of the output is known and not 0."""
    candidates: Annotated[int, Field(ge=1, le=64)] = 1
    """Of up to this many random places, an example takes the one with the most boundaries."""


class AffinityLoss(Settings):
    name: Literal["mse", "bce"] = "mse"
    """The squared error of the sigmoid, or its cross-entropy."""
    grow_boundary: NonNegativeInt = 1
    """First shrink each object by this many voxels."""
    grow_in_plane: bool | None = None
    """Shrink within each section. Default: for thick sections."""
    zero_is_unlabelled: bool = False
    """Give no loss to a pair of voxels that are both 0, whatever each volume's `zero` is."""
    balance: Literal["together", "each_offset", "none"] = "together"
    """Weigh an example's 0s and 1s alike, over all offsets or for each."""
    balance_clip: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    """In balancing, a share counts as at least this, and at most 1 − this."""
    affinity_weight: NonNegativeFloat = 1
    """Multiplies the affinities' loss."""
    foreground_weight: NonNegativeFloat = 1
    """Multiplies the loss of `model.foreground`."""


class AffinityRecords(RecordSettings):
    """It has the keys of any `records`, and these."""

    snapshot_steps: NonNegativeInt = 0
    """Steps between HDF5 snapshots of a batch."""
    pipeline_steps: NonNegativeInt = 1000
    """Steps between reports of the time in each step of preparing examples."""


@dataclass(frozen=True)
class AffinityGeometry:
    """An example's window holds the FOV and the labels, and the boxes count from its corner."""

    window: Window
    context: Vec3  # of labels around the output, for the offsets and for growing boundaries
    swaps_unequal_sizes: bool

    @property
    def fov(self) -> Vec3:
        return self.window.input

    @property
    def margin(self) -> Vec3:
        """Of a coordinate from the border: none, since an example is moved into its volume."""
        return 0, 0, 0

    @property
    def image(self) -> Box:
        overhang = negate(self.window.output_box.grow(self.context).start)
        return Box.of_shape(self.fov).shift(vec3(max(n, 0) for n in overhang))

    @property
    def output(self) -> Box:
        return self.window.output_box.shift(self.image.start)

    @property
    def labels(self) -> Box:
        return self.output.grow(self.context)

    @property
    def size(self) -> Vec3:
        return add(self.image.stop, self.image.start)

    def axis_kinds(self, voxel_size: VoxelSize | None) -> list[tuple[float, ...]]:
        sizes = () if self.swaps_unequal_sizes else (self.fov, self.window.output)
        return list(zip(*sizes, voxel_size or (1, 1, 1), strict=True))


class AffinityRun(RunSettings):
    has_one_scale: ClassVar[bool] = True

    task: Literal["affinity"]
    """For pairs of voxels, whether they lie in one object."""
    model: AnyAffinityNetwork = CompactAffinityNetwork()
    loss: AffinityLoss = AffinityLoss()
    sampling: AffinitySampling = AffinitySampling()
    augment: Augment = Augment()
    optimizer: DenseOptimizer = DenseOptimizer()
    records: AffinityRecords = AffinityRecords()
    segmentation: AgglomerationSettings | None = None
    """Keys of the top-level `segmentation` to override for this run."""

    def takes_zero_as_unlabelled(self, volume: VolumeSource, seems_so: bool) -> bool:
        """A foreground that is learnt from the labels shows that their 0 is background."""
        shows_background = self.model.foreground and not volume.foreground
        return self.loss.zero_is_unlabelled or (seems_so and not shows_background)

    @property
    def geometry(self) -> AffinityGeometry:
        steps, window = self.loss.grow_boundary, self.model.training_window
        context = add(self.model.reach, (0 if self.model.is_flat else steps, steps, steps))
        return AffinityGeometry(window, context, self.augment.permute is not None)
