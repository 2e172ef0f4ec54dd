"""The settings of a run with `task: ffn`."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from ffnflow.geometry import Vec3, VoxelSize, add, half, vec3
from ffnflow.settings.augment import Augment
from ffnflow.settings.base import Probability, Settings
from ffnflow.settings.losses import LossSettings
from ffnflow.settings.networks import AnyNetwork, StandardNetwork
from ffnflow.settings.segmentation import FloodSettings, FloodTrials
from ffnflow.settings.training import OptimizerSettings, Precision, RunSettings, Sampling


@dataclass(frozen=True)
class FfnGeometry:
    """The windows of one FFN pass, and how far it travels in an example. All sizes are odd."""

    fov: Vec3  # image that the network reads
    canvas_fov: Vec3  # canvas that it reads
    output_fov: Vec3  # canvas that it updates
    deltas: Vec3
    moves: int = 1  # the scored patch reaches this many moves from the centre
    spare_moves: int = 0  # the FOV may travel this many further

    @property
    def reach(self) -> Vec3:
        """The largest offset of the FOV from the example's centre."""
        return vec3(delta * (self.moves + self.spare_moves) for delta in self.deltas)

    @property
    def radius(self) -> Vec3:
        """The partition radius."""
        return add(half(self.fov), self.deltas)

    @property
    def margin(self) -> Vec3:
        """The image needed on each side of a centre."""
        return add(half(self.fov), self.reach)

    @property
    def patch(self) -> Vec3:
        return vec3(2 * n + 1 for n in self.margin)

    @property
    def scored_patch(self) -> Vec3:
        sizes = zip(self.output_fov, self.deltas, strict=True)
        return vec3(size + 2 * delta * self.moves for size, delta in sizes)

    def axis_kinds(self, voxel_size: VoxelSize | None) -> list[tuple[float, ...]]:
        """Each axis's sizes: two can be swapped if these agree. Unknown voxels count as cubic."""
        sizes = self.fov, self.canvas_fov, self.output_fov, self.deltas
        return list(zip(*sizes, voxel_size or (1, 1, 1), strict=True))


class Thresholds(Settings):
    """Probabilities that a model is trained with, and must be used with."""

    pad_value: Probability = 0.05
    """The canvas starts at this."""
    init_activation: Probability = 0.95
    """Its centre starts at this."""
    move_threshold: Probability = 0.9
    """The FOV moves only to where the canvas reaches this."""


class FfnSampling(Thresholds, Sampling):
    policy: Literal["fixed", "max_pred_moves"] = "fixed"
    """Visit a grid of offsets, or follow the best voxel of each face as flood filling does."""
    fov_moves: PositiveInt = 1
    """How many moves the scored patch reaches from its centre."""
    shuffle_moves: bool = True
    """Give each training example its own order of the `fixed` offsets."""
    max_passes: PositiveInt | None = None
    """End a training example after this many passes. Evaluation has no such cap."""

    @model_validator(mode="after")
    def _seed_allows_a_pass(self) -> Self:
        if not self.pad_value < self.move_threshold <= self.init_activation:
            raise ValueError(
                f"found move_threshold {self.move_threshold}; it must be above pad_value "
                f"({self.pad_value}) and at most init_activation ({self.init_activation})"
            )
        return self


class FfnOptimizer(OptimizerSettings):
    """It has the keys of any `optimizer`, and this."""

    precision: Precision | None = None
    """Of the layers in training. A change continues the run. Default: `mixed_float16` for a
    built-in network on a GPU with tensor cores, and else `float32`."""


def flood_problems(
    settings: FloodSettings, thresholds: Thresholds, model: AnyNetwork
) -> Iterator[str]:
    low, high = thresholds.pad_value, thresholds.init_activation
    if settings.move_threshold and not low < settings.move_threshold <= high:
        yield (
            f"segmentation.move_threshold: found {settings.move_threshold}; it must be above the "
            f"model's pad_value ({low}) and at most its init_activation ({high})."
        )
    least = list(FfnRun(model=model).geometry.radius)
    if settings.regrow_radius and any(map(operator.lt, settings.regrow_radius, least)):
        yield (
            f"segmentation.regrow_radius: found {list(settings.regrow_radius)}, in which the FOV "
            f"cannot move. Use at least {least}."
        )


def default_fov(voxel_size: VoxelSize | None) -> Vec3:
    if voxel_size is None:
        return 33, 33, 33
    thickness = [size / min(voxel_size) for size in voxel_size]
    return vec3(33 if ratio < 1.5 else 17 if ratio < 8 else 9 for ratio in thickness)


class FfnRun(RunSettings):
    task: Literal["ffn"] = "ffn"
    """What the run learns: `ffn`, `mask` or `affinity`. Each has its own `model` and `loss`."""
    model: AnyNetwork = StandardNetwork()
    loss: LossSettings = LossSettings()
    sampling: FfnSampling = FfnSampling()
    augment: Augment = Augment()
    optimizer: FfnOptimizer = FfnOptimizer()
    segmentation: FloodTrials | None = None
    """Keys of the top-level `segmentation` to override for this run."""

    @property
    def trials(self) -> tuple[FloodSettings, ...]:
        """What evaluation segments with."""
        return self.segmentation.trials if self.segmentation else ()

    def with_fov(self, fov: Vec3) -> Self:
        """Fill in the sizes that the config leaves to be derived."""
        output = self.model.output_fov or self.model.canvas_fov or fov
        deltas = self.model.deltas or vec3(size // 4 for size in output)
        model = self.model.model_copy(update={"fov": fov, "deltas": deltas})
        return self.model_copy(update={"model": model})

    @property
    def geometry(self) -> FfnGeometry:
        fov, deltas = self.model.fov, self.model.deltas
        assert fov and deltas, "with_fov() comes first"
        spare_moves = 1 if self.sampling.policy == "max_pred_moves" else 0
        canvas = self.model.canvas_fov or fov
        output = self.model.output_fov or canvas
        return FfnGeometry(fov, canvas, output, deltas, self.sampling.fov_moves, spare_moves)

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds(**self.sampling.model_dump(include=set(Thresholds.model_fields)))
