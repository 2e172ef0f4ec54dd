"""The `loss` of an FFN run."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from ffnflow.settings.base import Settings
from ffnflow.settings.training import OptimizerSettings

Period = Annotated[int, Field(ge=2)]  # at 1, one of the two networks would never train
LossName = Literal[
    "sigmoid_pixelwise",
    "l1",
    "l1_continuity",
    "ssim",
    "ms_ssim",
    "boundary",
    "ot",
    "adversarial",
    "adversarial_sce",
    "patchgan",
    "patchgan_sce",
]


class AdversarySettings(Settings):
    update_every: Period | None = None
    """The adversary trains on each step that this divides, and the FFN on the others."""
    ffn_update_every: Period | None = None
    """The reverse. Give exactly one of the two."""
    optimizer: Literal["adam", "sgd"] = "adam"
    """Adam has β₁ 0.5. Gradients are clamped at ±0.7."""
    learning_rate: PositiveFloat = 1e-4
    """It follows the run's `schedule`."""
    smooth_labels: bool = False
    """Draw the label of each true mask from a normal distribution, in place of 1."""
    label_mean: float = 0.9
    """Of that distribution."""
    label_stddev: NonNegativeFloat = 0.025
    """Of that distribution."""
    spectral_normalization: bool = False
    """Of the adversary's convolutions."""

    @model_validator(mode="after")
    def _has_one_schedule(self) -> Self:
        if bool(self.update_every) == bool(self.ffn_update_every):
            raise ValueError("give exactly one of update_every and ffn_update_every")
        return self

    def trains_at(self, step: int) -> bool:
        if self.update_every:
            return step % self.update_every == 0
        return step % (self.ffn_update_every or 1) != 0

    @property
    def optimizer_settings(self) -> OptimizerSettings:
        return OptimizerSettings(
            name=self.optimizer,
            learning_rate=self.learning_rate,
            beta1=0.5,
            clip_value=0.7,
            clip_global_norm=0,
        )


class LossSettings(Settings):
    name: LossName = "sigmoid_pixelwise"
    """[Training](training.md#losses) has the formulas."""
    object_weight: PositiveFloat = 1
    """The weight of the true object's voxels, beside 1 for the rest. More gains recall, and costs
    precision."""
    weight: NonNegativeFloat = 1e-3
    """λ: of the continuity term, or of the adversary's term in the `_sce` losses."""
    alpha: NonNegativeFloat = 1e-6
    """How fast cross-entropy fades out of `ssim` and `boundary`, for each step."""
    ot_iterations: PositiveInt = 100_000
    """The most that the transport solver may take."""
    adversary: AdversarySettings | None = None
    """Required by the `adversarial` and `patchgan` losses."""

    @property
    def can_be_compiled(self) -> bool:
        """Whether XLA can. Two losses call NumPy, and MS-SSIM has branches of different shapes."""
        return self.name not in ("boundary", "ot", "ms_ssim")

    @model_validator(mode="after")
    def _adversary_fits(self) -> Self:
        needs_one = self.name.startswith(("adversarial", "patchgan"))
        if needs_one and not self.adversary:
            raise ValueError(
                f"{self.name} needs a schedule, such as adversary: {{update_every: 5}}"
            )
        if self.adversary and not needs_one:
            raise ValueError(f"{self.name} has no adversary; use an adversarial or patchgan loss")
        return self
