"""The flags of the original trainer and its forks, and the settings that they stand for."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Json, NonNegativeInt, PositiveFloat, PositiveInt

from ffnflow.compat.flags import ExtentFromXyz, Flags
from ffnflow.errors import UserError, suggest
from ffnflow.settings.augment import Axes
from ffnflow.settings.base import Listed, OddSize, Settings, explained
from ffnflow.settings.cards import Scale
from ffnflow.settings.ffn import FfnRun
from ffnflow.settings.losses import LossName

_TRACER = "fftracer.training.models.model.FFNTracerModel"
_MODELS = {
    "convstack_3d.ConvStack3DFFNModel": {"network": "standard"},
    "convstack_3d_bn.ConvStack3DFFNModel": {"network": "standard", "norm": "batch"},
    "convstack_3d_in.ConvStack3DFFNModel": {"network": "standard", "norm": "instance"},
    _TRACER: {"network": "tracer"},
}
_SCALING_RULES = ("none", "linear", "sqrt", "linear_batch", "sqrt_batch")
_Unset = BeforeValidator(lambda value: None if value in ("", "None") else value)


class ModelArguments(Settings):
    fov_size: ExtentFromXyz | None = None
    deltas: ExtentFromXyz | None = None
    depth: PositiveInt | None = None
    features: PositiveInt = 32


class AdversaryArguments(Settings):
    optimizer_name: Literal["adam", "sgd"]
    smooth_labels: bool
    noisy_label_mean: float = 0.9
    noisy_label_stddev: float = 0.025
    learning_rate: float = 1e-4
    spectral_normalization: bool = False


class TrainFlags(Flags):
    train_coords: str
    """A TFRecord file, a prefix or a glob."""
    data_volumes: str
    """name:path:dataset, separated by commas."""
    label_volumes: str
    """Likewise, with the same names."""
    train_dir: Path | None = None
    """For checkpoints, summaries, lc.txt and eval.txt."""
    train_base_dir: Path = Path("training-logs")
    """Without train_dir: the parent of a folder that is named after the settings."""
    model_name: str
    """Such as convstack_3d.ConvStack3DFFNModel."""
    model_args: Json[ModelArguments] = ModelArguments()
    """JSON with fov_size and deltas as x,y,z, and depth (9)."""
    depth: PositiveInt = 9
    fov_size: OddSize | None = None
    """The tracer's own flag, as z,y,x."""
    batch_size: PositiveInt = 4
    max_steps: PositiveInt = 10_000
    """Divided by the number of ranks, unless there are ps_tasks."""
    image_mean: float | None = None
    image_stddev: PositiveFloat | None = None
    image_offset_scale_map: Annotated[tuple[str, ...], Listed] = ()
    """name:mean:stddev, separated by commas."""
    with_membrane: bool = False
    """The images are z,y,x,2: grey value, then membrane map."""

    seed_pad: float = 0.05
    threshold: float = 0.9
    fov_policy: Literal["fixed", "max_pred_moves"] = "fixed"
    fov_moves: PositiveInt = 1
    shuffle_moves: bool = True
    permutable_axes: Axes = (1, 2)
    reflectable_axes: Axes = (0, 1, 2)

    optimizer: Literal["sgd", "momentum", "adagrad", "adam", "rmsprop"] = "sgd"
    learning_rate: PositiveFloat = 1e-3
    momentum: float = 0.9
    rmsprop_decay: float = 0.9
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    epsilon: float = 1e-8
    cap_gradient: Annotated[PositiveFloat | None, _Unset] = None
    """The most L2 norm of each variable's gradient. Without it, elements are clamped at ±0.7."""
    scaling_rule: Annotated[int, Field(ge=0, le=4)] | None = None
    """Multiply the rate by 1, N, √N, N·B or √(N·B). Without it: by N."""
    lr_scaling: Literal["linear", "sqrt"] | None = None
    warmup_steps: NonNegativeInt = 0
    decay_learning_rate_fraction: float = 0
    decay_learning_rate_steps: PositiveInt = 10_000
    learning_rate_decay_factor: float | None = None
    decay_steps: PositiveInt | None = None

    load_from_ckpt: Annotated[str | None, _Unset] = None
    """A checkpoint of ours, a saved model or a TF1 prefix, to start from or to evaluate."""
    eval_steps: PositiveInt | None = None
    """Evaluate for this many steps instead of training, and add a line to eval.txt."""
    ckpt_ticks: PositiveInt = 1
    """Evaluate up to this many checkpoints from the later half of the run."""
    ckpt_cap: Annotated[PositiveInt | None, _Unset] = None
    """Evaluate no checkpoint after this step."""
    validation_mode: bool = False
    """Evaluate for 50000 / batch_size steps, and log the scores."""
    topup_mode: bool = False
    """Refit batch norm's statistics for eval_steps (15000 / batch_size), and save."""
    adabn: bool = False

    sharding_rule: Annotated[int, Field(ge=0, le=1)] = 0
    """No effect: ranks never share an example."""
    master: str = ""
    task: NonNegativeInt = 0
    ps_tasks: NonNegativeInt = 0
    """How many of the MPI ranks serve parameters."""
    replica_step_delay: NonNegativeInt = 300
    num_intra_threads: NonNegativeInt = 0
    num_inter_threads: NonNegativeInt = 0

    summary_rate_secs: float | None = None
    """120, or 60 with several ranks."""
    summary_every_steps: NonNegativeInt = 0
    save_model_secs: float = 300
    max_to_keep: NonNegativeInt | None = None
    """5, or all with several ranks. 0 keeps all."""
    do_benchmark_test: NonNegativeInt = 0
    timelog: Path = Path("timelog")

    self_attention_layer: Annotated[PositiveInt | None, _Unset] = None
    loss_name: LossName = "sigmoid_pixelwise"
    l1lambda: float = 1e-3
    alpha: float = 1e-6
    ot_niters: Annotated[PositiveInt, BeforeValidator(lambda text: float(text))] = 100_000
    adv_args: Json[AdversaryArguments] | None = None
    adv_update_every_iters: int | None = None
    ffn_update_every_iters: int | None = None

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_steps or self.validation_mode) and not self.topup_mode

    def folder(self, run: FfnRun) -> Path:
        if self.train_dir:
            return self.train_dir.expanduser()
        fov, attention = "x".join(map(str, run.geometry.fov)), self.self_attention_layer
        name = f"{self.loss_name}_{self.optimizer}_lr{self.learning_rate:g}_fov{fov}"
        name += f"_depth{self.model_args.depth or self.depth}"
        if attention:
            name += f"_attention{attention}"
        return self.train_base_dir.expanduser() / name

    def scales(self, names: list[str]) -> dict[str, Scale]:
        scales = {}
        if self.image_mean is not None and self.image_stddev:
            scales = dict.fromkeys(names, Scale(mean=self.image_mean, stddev=self.image_stddev))
        for entry in self.image_offset_scale_map:
            try:
                name, mean, stddev = entry.split(":")
                scales[name] = Scale(mean=float(mean), stddev=float(stddev))
            except ValueError:
                raise UserError(
                    f"--image_offset_scale_map: found {entry!r}; write name:128:33."
                ) from None
        if missing := [name for name in names if name not in scales]:
            raise UserError(
                f"Give --image_mean and --image_stddev, or --image_offset_scale_map for {missing}."
            )
        return scales

    def run(self, ranks: int) -> FfnRun:
        workers = ranks - self.ps_tasks
        if self.master or self.task or workers < 1:
            raise UserError(
                "The ranks of one MPI job take the place of --master and --task. Start all servers "
                f"and workers at once: mpiexec -n {max(self.ps_tasks, 1) + 2} ffnflow compat train "
                f"--ps_tasks={max(self.ps_tasks, 1)} …"
            )
        in_step = 1 if self.ps_tasks else workers  # the workers behind each update
        if self.max_steps < in_step:
            raise UserError(f"--max_steps {self.max_steps} leaves no step for {workers} ranks.")
        settings = {
            "steps": self.max_steps // in_step,
            "batch_size": self.batch_size,
            "workers": workers,
            "init_from": self.load_from_ckpt or ("train_dir" if self.topup_mode else None),
            "model": self._model(),
            "loss": self._loss(),
            "sampling": {
                "pad_value": self.seed_pad,
                "move_threshold": self.threshold,
                "policy": self.fov_policy,
                "fov_moves": self.fov_moves,
                "shuffle_moves": self.shuffle_moves,
            },
            "augment": {"permute": self.permutable_axes, "reflect": self.reflectable_axes},
            "optimizer": self._optimizer(),
            "schedule": self._schedule(),
            "backend": self._backend(),
            "records": self._records(several=in_step > 1),
        }
        with explained("The flags stand for a config with this fault"):
            return FfnRun.model_validate(settings)

    def _model(self) -> dict[str, Any]:
        name = _TRACER if self.model_name.endswith("FFNTracerModel") else self.model_name
        if name not in _MODELS:
            raise UserError(f"--model_name: unknown model {name!r}. {suggest(name, _MODELS)}")
        arguments = self.model_args
        given = {
            "fov": arguments.fov_size or self.fov_size,
            "deltas": arguments.deltas,
            "depth": arguments.depth or self.depth,
            "features": arguments.features,
            "attention_block": self.self_attention_layer,
            "membrane": self.with_membrane,
            # As in the original, the flag has no effect on a network without batch norm.
            "adaptive_norm": self.adabn and _MODELS[name].get("norm") == "batch",
        }
        if name != _TRACER and not (given["fov"] and given["deltas"]):
            example = '{"fov_size": [33, 33, 33], "deltas": [8, 8, 8]}'
            raise UserError(f"--model_args needs fov_size and deltas, as in '{example}'.")
        return _MODELS[name] | {key: value for key, value in given.items() if value is not None}

    def _loss(self) -> dict[str, Any]:
        loss: dict[str, Any] = {"name": self.loss_name, "weight": self.l1lambda}
        if self.loss_name.startswith(("adversarial", "patchgan")):
            if not (given := self.adv_args):
                example = '{"optimizer_name": "adam", "smooth_labels": true}'
                raise UserError(
                    f"--loss_name {self.loss_name} needs --adv_args, as in '{example}'."
                )
            loss["adversary"] = {
                "update_every": self.adv_update_every_iters,
                "ffn_update_every": self.ffn_update_every_iters,
                "optimizer": given.optimizer_name,
                "label_mean": given.noisy_label_mean,
                "label_stddev": given.noisy_label_stddev,
                "smooth_labels": given.smooth_labels,
                "learning_rate": given.learning_rate,
                "spectral_normalization": given.spectral_normalization,
            }
        return loss | {"alpha": self.alpha, "ot_iterations": self.ot_niters}

    def _optimizer(self) -> dict[str, Any]:
        return {
            "name": self.optimizer,
            **self.model_dump(include={"learning_rate", "momentum", "rmsprop_decay", "epsilon"}),
            "beta1": self.adam_beta1,
            "beta2": self.adam_beta2,
            "clip_value": 0 if self.cap_gradient else 0.7,
            "clip_norm": self.cap_gradient or 0,
            "clip_global_norm": 0,
            "trainable": "norm_statistics" if self.topup_mode else "all",
            "precision": "float32",  # like XLA, the originals have no flag to turn float16 off
        }

    def _schedule(self) -> dict[str, Any]:
        scaling: str = self.lr_scaling or ("none" if self.ps_tasks else "linear")
        if self.scaling_rule is not None:
            scaling = _SCALING_RULES[self.scaling_rule]
        schedule = {"scaling": scaling, "warmup": "from_base", "warmup_steps": self.warmup_steps}
        fraction, factor = self.decay_learning_rate_fraction, self.learning_rate_decay_factor
        steps = self.decay_steps
        if factor or steps:
            if fraction or not (factor and steps):
                raise UserError(
                    "A staircase takes both --learning_rate_decay_factor and --decay_steps, and "
                    "no --decay_learning_rate_fraction."
                )
            decay = "staircase"
        elif fraction:
            decay, factor, steps = "exponential", fraction, self.decay_learning_rate_steps
        else:
            decay, factor = "none", 1
        return schedule | {"decay": decay, "decay_factor": factor, "decay_steps": steps}

    def _backend(self) -> dict[str, Any]:
        threads = {"intra_threads": self.num_intra_threads, "inter_threads": self.num_inter_threads}
        plain = threads | {"xla": False}
        if not self.ps_tasks:
            return plain
        servers = {"servers": self.ps_tasks, "start_delay": self.replica_step_delay}
        return {"name": "parameter_server", **servers, **plain}

    def _records(self, several: bool) -> dict[str, Any]:
        seconds, kept = (60.0, 0) if several else (120.0, 5)
        if self.summary_rate_secs is not None:
            seconds = self.summary_rate_secs
        elif self.summary_every_steps:
            seconds = 0
        if self.max_to_keep is not None:
            kept = self.max_to_keep
        return {
            "summary_seconds": seconds,
            "summary_steps": self.summary_every_steps,
            "checkpoint_seconds": self.save_model_secs,
            "keep_recent": kept or None,
            "keep_every_hours": 0.25,
        }
