"""Fills in what a run leaves open, and refuses combinations that cannot work."""

import importlib.machinery
import importlib.util
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ffnflow import layout
from ffnflow.artifacts.models import MaskCard, ModelCard, check_trusted, model_files, read_card
from ffnflow.errors import UserError, suggest
from ffnflow.geometry import VoxelSize, half, has_thick_sections, show
from ffnflow.settings.affinity import AffinityRun
from ffnflow.settings.base import explained
from ffnflow.settings.config import Config
from ffnflow.settings.dense import AnyUNet, CustomDenseNetwork
from ffnflow.settings.ffn import FfnRun, default_fov, flood_problems
from ffnflow.settings.mask import MaskRun
from ffnflow.settings.networks import CustomNetwork, TracerNetwork
from ffnflow.settings.runs import Run
from ffnflow.settings.segmentation import AgglomerationSettings, FloodTrials, PredictionSettings
from ffnflow.volumes.headers import Header

_SMALLEST_OUTPUT = {"ssim": 11, "ms_ssim": 13}  # their filters have to fit


class UnreadVolume(Exception):
    """A run cannot be planned, for a reason that has been given already."""


@dataclass(frozen=True)
class ResolvedRun:
    run: Run
    equalised: bool
    initial_model: Path | None = None
    initial_files: Sequence[Path] = ()  # as Snakemake inputs
    changes_equalising: bool = False  # from that of the initial model


def resolve_run(name: str, config: Config, headers: Mapping[str, Header]) -> ResolvedRun:
    run, folder, files, equalised = config.runs[name], None, [], None
    used = [row for row in config.volumes_of(name) if run.steps or row.role != "train"]
    used += config.applied_to(name)
    if any(row.name not in headers for row in [*used, *config.volumes_of(name)]):
        raise UnreadVolume
    if not (used or run.task == "mask"):
        raise UserError(f"runs.{name} only evaluates, so add a validation or test volume.")
    if run.init_from and run.init_from in config.runs:
        source = resolve_run(run.init_from, config, headers)
        folder, equalised = layout.RunFiles(run.init_from).model, source.equalised
        run, files = _inherit(name, run, source.run, config), [folder]
    elif run.init_from:
        folder = Path(run.init_from).expanduser()
        if not folder.is_dir():
            raise UserError(
                f"runs.{name}.init_from: {run.init_from!r} is neither a run nor a folder with a "
                "saved model; `ffnflow import-checkpoint` makes one. "
                + suggest(run.init_from, config.runs)
            )
        card, files = read_card(folder), model_files(folder)
        check_trusted(folder, card, run.model.network, f"runs.{name}.model.network")
        run, equalised = _inherit(name, run, card, config), card.normalisation.equalised

    training = [row for row in config.volumes_of(name) if run.steps and row.role == "train"]
    voxel_sizes = {row.name: headers[row.name].voxel_size for row in training}
    if run.task == "ffn":
        run = _with_flooding(_with_fov(name, run, voxel_sizes.values()), config.flooding(name))
    else:
        run = _with_sizes(run, config, voxel_sizes.values())
    found = list(problems(run, voxel_sizes))
    if run.model.membrane and (bare := [row.name for row in used if not row.membrane]):
        found.append(f"model.membrane: give these volumes a `membrane`: {', '.join(bare)}.")
    if run.task == "affinity" and run.model.foreground and run.loss.zero_is_unlabelled:
        bare = [row.name for row in used if row.role == "train" and not row.foreground]
        cause = "loss.zero_is_unlabelled: the labels then show no background for model.foreground"
        found += [f"{cause}. Give {volume!r} a `foreground`." for volume in bare[:1]]
    inherited = equalised
    if training:
        equalised = headers[training[0].name].is_equalised
    if others := [row.name for row in used if headers[row.name].is_equalised != equalised]:
        found.append(
            f"model: it learns from images {'with' if equalised else 'without'} [equalise]. "
            f"Do the same to those of {', '.join(others)}."
        )
    if found:
        raise UserError("\n  ".join(f"runs.{name}.{problem}" for problem in found))
    return ResolvedRun(run, bool(equalised), folder, files, inherited not in (None, equalised))


def _with_fov(name: str, run: FfnRun, voxel_sizes: Iterable[VoxelSize | None]) -> FfnRun:
    fovs = set(map(default_fov, voxel_sizes))
    if not run.model.fov and len(fovs) > 1:
        raise UserError(
            f"runs.{name}.model.fov: the training volumes' voxel sizes suggest different "
            f"values ({', '.join(str(list(fov)) for fov in sorted(fovs))}). Choose one."
        )
    return run.with_fov(run.model.fov or fovs.pop())


def _with_flooding(run: FfnRun, given: FloodTrials) -> FfnRun:
    """The run's own section may by now hold the settings of the model that it starts from."""
    inherited = run.segmentation.model_dump(exclude_unset=True) if run.segmentation else {}
    settings = FloodTrials(**inherited | given.model_dump(exclude_unset=True)).completed()
    return run.model_copy(update={"segmentation": settings if settings.changed() else None})


def _with_sizes(
    run: MaskRun | AffinityRun, config: Config, voxel_sizes: Iterable[VoxelSize | None]
) -> MaskRun | AffinityRun:
    """Also takes over the keys of the top-level `segmentation` that apply to its task."""
    kind = PredictionSettings if run.task == "mask" else AgglomerationSettings
    shared = config.segmentation.model_dump(include=set(kind.model_fields))
    own = run.segmentation.model_dump(exclude_unset=True) if run.segmentation else {}
    voxel_size = max(voxel_sizes, key=has_thick_sections, default=None)
    model = run.model.resolved() if run.task == "mask" else run.model.resolved_for(voxel_size)
    return run.model_copy(update={"model": model, "segmentation": kind(**shared | own)})


def _inherit(name: str, run: Run, source: Run | ModelCard, config: Config) -> Run:
    if run.task != source.task:
        raise UserError(f"runs.{name}.task: found {run.task}; {run.init_from} needs {source.task}.")
    theirs, given = source.model.model_dump(), run.model_dump(exclude_unset=True)
    for key, value in given.get("model", {}).items():
        if key not in source.model.adjustable and theirs.get(key) != value:
            raise UserError(
                f"runs.{name}.model.{key}: found {value!r}, but the weights of {run.init_from} "
                f"need {theirs.get(key)!r}. Leave the key out."
            )
    if source.task == "ffn":
        given["sampling"] = source.thresholds.model_dump() | given.get("sampling", {})
        not_inherited = {"threshold", "evaluate", "candidates"}
        given["segmentation"] = source.segmentation and source.segmentation.changed(not_inherited)
    elif source.task == "mask":
        loss = source.loss if isinstance(source, MaskCard) else source.loss_name
        given["loss"] = {"name": loss} | given.get("loss", {})
    elif source.segmentation:  # its threshold is only a fallback, which evaluation reads
        overridden = {"threshold", *config.segmentation.model_fields_set}
        own = given.get("segmentation") or {}
        given["segmentation"] = source.segmentation.changed(overridden) | own
    if "fov" in given.get("model", {}) and isinstance(source.model, AnyUNet):
        theirs["label_size"] = None  # derived anew
    given["model"] = theirs | given.get("model", {})
    with explained(f"runs.{name}"):
        run = type(run).model_validate(given)
    if getattr(run.model, "layout", None) != getattr(source.model, "layout", None):
        raise UserError(
            f"runs.{name}.model.fov: found {given['model']['fov']}, which gives other kernels than "
            f"the {source.model.fov} of {run.init_from}. Leave the key out."
        )
    return run


def problems(run: Run, voxel_sizes: Mapping[str, VoxelSize | None]) -> Iterator[str]:
    """Each starts with its key below the run. `voxel_sizes` are those of the training volumes."""
    yield from _ffn_problems(run) if run.task == "ffn" else run.problems()
    yield from _network_problems(run)
    rotates = run.augment.deformation and any(run.augment.deformation.rotation)
    for volume, size in voxel_sizes.items():
        kinds, axes = run.geometry.axis_kinds(size), run.augment.permute or ()
        if len({kinds[axis] for axis in axes}) > 1:
            yield (
                f"augment.permute: the axes {', '.join('zyx'[axis] for axis in axes)} differ in "
                f"the model's sizes (fov {list(run.geometry.fov)}) or the voxel size of "
                f"{volume!r}. Swap only axes that are alike."
            )
            break
        if rotates and size and not math.isclose(size[1], size[2], rel_tol=0.05):
            yield f"augment: a rotation needs square pixels, and {volume!r} has {show(size)} nm."
            break


def _ffn_problems(run: FfnRun) -> Iterator[str]:
    yield from _geometry_problems(run)
    for settings in run.trials or filter(None, [run.segmentation]):
        yield from flood_problems(settings, run.thresholds, run.model)
    model, loss, output = run.model, run.loss.name, run.geometry.output_fov
    if isinstance(model, TracerNetwork):
        if run.geometry.fov[0] != 1:
            yield f"model.fov: the tracer is 2-D; use {[1, *run.geometry.fov[1:]]}."
        if (model.attention_block or 0) >= model.depth:
            yield f"model.attention_block: {model.attention_block} is not below model.depth."
    if min(output[1:]) < (least := _SMALLEST_OUTPUT.get(loss, 1)):
        yield f"loss.name: {loss} needs an output of {least} or more in y and x, not {output}."
    if run.backend.xla and not run.loss.can_be_compiled:
        yield f"backend.xla: found true, but XLA cannot compile the loss {loss}. Use false."
    if loss == "ot" and output[0] > 1:
        yield f"loss.name: ot is for 2-D networks such as the tracer, not for {list(output)}."
    if loss == "ot" and not importlib.util.find_spec("ot"):
        yield "loss.name: ot needs POT. Install ffnflow's extra `ot`."


def _geometry_problems(run: FfnRun) -> Iterator[str]:
    geometry = run.geometry
    for key, size, limit, what in (
        ("canvas_fov", geometry.canvas_fov, geometry.fov, "the canvas lies inside the FOV"),
        (
            "output_fov",
            geometry.output_fov,
            geometry.canvas_fov,
            "the output lies inside the canvas",
        ),
        ("deltas", geometry.deltas, half(geometry.output_fov), "a move ends inside the output"),
    ):
        if any(map(operator.gt, size, limit)):
            yield f"model.{key}: found {list(size)}, but {what}. Use at most {list(limit)}."


def _network_problems(run: Run) -> Iterator[str]:
    model = run.model
    if isinstance(model, CustomNetwork | CustomDenseNetwork):
        package = model.network.replace(":", ".").split(".")[0]
        in_project = importlib.machinery.PathFinder.find_spec(package, [str(Path.cwd())])
        if not (in_project or importlib.util.find_spec(package)):
            yield f"model.network: {package} is neither installed nor in {Path.cwd()}."
        return
    norm = model.layout.norm if isinstance(model, AnyUNet) else getattr(model, "norm", "none")
    if norm != "batch":
        cure = f"batch norm, and model.norm is {norm!r}. Use a network with `norm: batch`."
        if getattr(model, "adaptive_norm", False):
            yield f"model.adaptive_norm: this adapts {cure}"
        if run.optimizer.trainable == "norm_statistics":
            yield f"optimizer.trainable: norm_statistics refits {cure}"
