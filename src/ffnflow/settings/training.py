"""The settings of a run that every task shares."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ffnflow.settings.base import Batch, Listed, Name, Settings
from ffnflow.settings.stages import CoordinateRules

Precision = Literal["float32", "mixed_float16", "mixed_bfloat16"]
Decay = Annotated[float, Field(ge=0, lt=1)]


class Sampling(Settings):
    volumes: Annotated[tuple[Name, ...], Listed, Field(min_length=1)] | None = None
    """The volumes that the run trains and is scored on. Default: all that no run with the other
    kind of labels (classes or objects) lists here, and that do not name this run's prediction."""
    norm_factor: PositiveFloat | None = None
    """Brings grey values to between 0 and 1, to augment them. Default: 1/255 for uint8, 1/65535 for
    uint16, and else 1; for images below a quarter of that range, 1 / their highest value."""


class OptimizerSettings(Settings):
    name: Literal["adam", "muon", "radam", "sgd", "momentum", "adagrad", "rmsprop"] = "adam"
    """The update rule."""
    learning_rate: PositiveFloat = 1e-3
    """The rate that `schedule` starts from."""
    momentum: Decay = 0.9
    """For `momentum` and `rmsprop`."""
    rmsprop_decay: Decay = 0.9
    """For `rmsprop`."""
    beta1: Decay = 0.9
    """For `adam`, `muon` and `radam`."""
    beta2: Decay = 0.999
    """For the same."""
    epsilon: PositiveFloat = 1e-8
    """For those and `rmsprop`."""
    weight_decay: NonNegativeFloat = 0
    """Each step shrinks the weights by this times the rate."""
    clip_value: NonNegativeFloat = 0
    """Clamp each element of the averaged gradient to ± this. 0 is off."""
    clip_norm: NonNegativeFloat = 0
    """Then shrink each variable's gradient to at most this L2 norm. 0 is off."""
    clip_global_norm: NonNegativeFloat = 1
    """Then shrink all gradients together to at most this L2 norm. 0 is off."""
    average_decay: Decay = 0
    """Keep a moving average of the weights, such as 0.999, and evaluate that. 0 is off."""
    trainable: Literal["all", "norm_statistics"] = "all"
    """`norm_statistics` refits batch norm's moving averages, and leaves every weight alone."""


class DenseOptimizer(OptimizerSettings):
    """It has the keys of any `optimizer`, and this. Affinity runs have the same."""

    precision: Precision | Literal["auto"] = "float32"
    """Of the layers in training. Weights, losses and saved models stay float32. `auto` is
    `mixed_bfloat16` on a GPU that has it, from the A100 on."""


class EarlyStop(Settings):
    score: Annotated[float, Field(ge=0, lt=1)] = 0.97
    """Stop once precision and recall on the training patches both exceed this. For masks, these
    are means over the classes above 0, and for affinities those of the boundaries."""
    min_patches: PositiveInt = 100
    """Judge only once this many patches have finished since the last check, over all workers."""
    every_steps: PositiveInt = 100
    """Steps between checks."""


class ScheduleSettings(Settings):
    scaling: Literal["none", "linear", "sqrt", "linear_batch", "sqrt_batch"] = "none"
    """Multiply the rate by 1, N, √N, N·B or √(N·B), for N workers with a batch of B."""
    warmup: Literal["from_zero", "from_base", "hold"] | None = None
    """Ramp up from 0 or from the unscaled rate, or hold that and jump. Default: `from_base` if
    the rate is scaled, else `from_zero`."""
    warmup_steps: NonNegativeInt | None = None
    """Default: 3% of `steps`."""
    decay: Literal["cosine", "linear", "exponential", "staircase", "none"] = "cosine"
    """`cosine` falls to a hundredth at `decay_steps`. So does `linear`, after holding the rate for
    30% of the way. The next two multiply by `decay_factor` every `decay_steps`, smoothly or at
    once."""
    decay_steps: PositiveInt | None = None
    """Default: `steps`, also once that is raised. A number stays as it is."""
    decay_factor: Annotated[float, Field(gt=0, le=1)] = 0.1
    """For `exponential` and `staircase`."""
    early_stop: EarlyStop | None = None
    """Off unless given; `{}` takes its defaults."""


class BackendSettings(Settings):
    name: Literal["auto", "single", "horovod", "mpi", "parameter_server"] = "auto"
    """How gradients are averaged. `auto` is `single` for one worker, else `horovod` if it is
    installed, else `mpi`. `parameter_server` is asynchronous, and not reproducible."""
    servers: PositiveInt = 1
    """For `parameter_server`: ranks that hold the weights, in addition to the workers."""
    start_delay: NonNegativeInt = 0
    """For `parameter_server`: worker k starts at k times this step."""
    intra_threads: NonNegativeInt = 0
    """Threads inside one operation. 0: each worker's share of the job's cores."""
    inter_threads: NonNegativeInt = 0
    """Operations run at once. 0: one on a CPU, and TensorFlow's choice with a GPU."""
    xla: bool | None = None
    """Compile the gradient and the update, each by itself. Default: on a GPU, for a built-in FFN
    or the compact network."""
    loaders: PositiveInt = 1
    """Threads of each worker that prepare examples. The results do not depend on it."""
    prefetch: PositiveInt = 1
    """Batches that they prepare ahead. Nor on this."""

    @model_validator(mode="after")
    def _only_servers_stagger(self) -> Self:
        if self.name != "parameter_server" and (self.start_delay or self.servers > 1):
            raise ValueError(
                f"start_delay and servers need `name: parameter_server`, not {self.name}. Its "
                "workers wait for each other at every step, so a late one would stall them all"
            )
        return self

    @property
    def server_ranks(self) -> int:
        return self.servers if self.name == "parameter_server" else 0


def _check_range(steps: tuple[int, int]) -> tuple[int, int]:
    if steps[0] >= steps[1]:
        raise ValueError(f"found {list(steps)}; give the start, then a later stop: [100, 110]")
    return steps


class RecordSettings(Settings):
    """What training writes, and how often. A change reruns nothing. An interval of 0 is off."""

    curve_steps: NonNegativeInt = 100
    """Steps between rows of `curve.csv`."""
    progress_seconds: NonNegativeFloat = 20
    """Time between progress lines in the log."""
    summary_seconds: NonNegativeFloat = 120
    """Time between TensorBoard summaries."""
    summary_steps: NonNegativeInt = 0
    """Steps between TensorBoard summaries."""
    histograms: bool = True
    """Add histograms of the weights, and of rank 0's gradients, to the summaries."""
    validation_steps: NonNegativeInt = 0
    """Steps between scores on the validation patches, written to `validation.csv`."""
    profile_steps: (
        Annotated[tuple[PositiveInt, PositiveInt], Listed, AfterValidator(_check_range)] | None
    ) = None
    """`[start, stop]`: trace the updates between these steps for TensorBoard's profiler."""
    checkpoint_seconds: NonNegativeFloat = 300
    """Time between checkpoints. The last step is always saved."""
    checkpoint_steps: NonNegativeInt = 0
    """Steps between checkpoints."""
    keep_recent: Annotated[int, Field(ge=1)] | None = 5
    """How many of the newest checkpoints to keep. `null` keeps all."""
    keep_every_hours: NonNegativeFloat = 1
    """Also keep for good one checkpoint for each span of this much training."""


class RunSettings(Settings):
    has_one_scale: ClassVar[bool] = False  # for volumes that look alike; else each has its own
    labels_are_classes: ClassVar[bool] = False  # else they are the ids of objects

    steps: NonNegativeInt = 10_000
    """Optimiser updates in all, whatever the number of workers. Raising it continues the run.
    0 only evaluates `init_from`."""
    batch_size: Batch = 4
    """Examples for each worker."""
    workers: Batch = 1
    """Training processes: one for each GPU, or CPU workers."""
    init_from: str | None = None
    """Another run, the folder of a saved model, or [`starter`](starter.md), whose weights this one
    starts from. `model`, `loss` and the thresholds of `sampling` then default to that model's."""
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    backend: BackendSettings = BackendSettings()
    records: RecordSettings = RecordSettings()
    coordinates: CoordinateRules | None = None
    """Keys of the top-level `coordinates` to override for this run."""

    @property
    def trials(self) -> tuple[Settings, ...]:
        """The `segmentation` settings for evaluation to choose from, if there is a choice."""
        return ()

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        if not self.init_from and (not self.steps or self.optimizer.trainable != "all"):
            cause = "optimizer.trainable: norm_statistics" if self.steps else "steps: 0"
            raise ValueError(f"`{cause}` learns no weights, so it needs init_from")
        if self.backend.name == "single" and self.workers > 1:
            raise ValueError(f"backend.name `single` cannot run {self.workers} workers; use `auto`")
        return self
