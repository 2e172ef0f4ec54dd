"""Fills in what a run leaves open, and refuses combinations that cannot work."""

import importlib.machinery
import importlib.util
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ffnflow import layout
from ffnflow.errors import UserError, suggest
from ffnflow.geometry import VoxelSize, half
from ffnflow.io.models import model_files, read_card
from ffnflow.planning.headers import Header
from ffnflow.settings.base import explained
from ffnflow.settings.ffn import FfnRun, Thresholds, default_fov
from ffnflow.settings.networks import AnyNetwork, CustomNetwork, TracerNetwork

_SMALLEST_OUTPUT = {"ssim": 11, "ms_ssim": 13}  # their filters have to fit


@dataclass(frozen=True)
class ResolvedRun:
    run: FfnRun
    initial_model: Path | None = None
    initial_files: Sequence[Path] = ()  # as Snakemake inputs


def resolve_run(
    name: str, runs: Mapping[str, FfnRun], headers: Sequence[Header], heirs: Sequence[str] = ()
) -> ResolvedRun:
    run, folder, files = runs[name], None, []
    if name in heirs:
        raise UserError(f"init_from goes round in a circle: {' → '.join([*heirs, name])}.")
    if run.init_from and run.init_from in runs:
        source = resolve_run(run.init_from, runs, headers, [*heirs, name]).run
        folder = layout.RunFiles(run.init_from).model
        run, files = _inherit(name, run, source.model, source.thresholds), [folder]
    elif run.init_from:
        folder = Path(run.init_from).expanduser()
        if not folder.is_dir():
            raise UserError(
                f"runs.{name}.init_from: {run.init_from!r} is neither a run nor a folder with a "
                "saved model; `ffnflow import-checkpoint` makes one. "
                + suggest(run.init_from, runs)
            )
        card, files = read_card(folder), model_files(folder)
        if isinstance(card.model, CustomNetwork) and run.model.network != card.model.network:
            raise UserError(
                f"runs.{name}: {folder} needs the code {card.model.network}, and only the config "
                "may name code to import. If you trust it, give it as model.network."
            )
        run = _inherit(name, run, card.model, card.thresholds)

    training = [header for header in headers if header.row.role == "train" and run.steps]
    fovs = {default_fov(header.voxel_size) for header in training}
    if not run.model.fov and len(fovs) > 1:
        raise UserError(
            f"runs.{name}.model.fov: the training volumes' voxel sizes suggest different "
            f"values ({', '.join(str(list(fov)) for fov in sorted(fovs))}). Choose one."
        )
    run = run.with_fov(run.model.fov or fovs.pop())
    found = list(problems(run, {header.row.name: header.voxel_size for header in training}))
    used = [header.row for header in headers if run.steps or header.row.role != "train"]
    if run.model.membrane and (bare := [row.name for row in used if not row.membrane]):
        found.append(f"model.membrane: give these volumes a `membrane`: {', '.join(bare)}.")
    if found:
        raise UserError("\n  ".join(f"runs.{name}.{problem}" for problem in found))
    return ResolvedRun(run, folder, files)


def _inherit(name: str, run: FfnRun, model: AnyNetwork, thresholds: Thresholds) -> FfnRun:
    theirs, given = model.model_dump(), run.model_dump(exclude_unset=True)
    for key, value in given.get("model", {}).items():
        if key not in model.adjustable and theirs.get(key) != value:
            raise UserError(
                f"runs.{name}.model.{key}: found {value!r}, but the weights of {run.init_from} "
                f"need {theirs.get(key)!r}. Leave the key out."
            )
    given["model"] = theirs | given.get("model", {})
    given["sampling"] = thresholds.model_dump() | given.get("sampling", {})
    with explained(f"runs.{name}"):
        return FfnRun.model_validate(given)


def problems(run: FfnRun, voxel_sizes: Mapping[str, VoxelSize | None]) -> Iterator[str]:
    """Each starts with its key below the run. `voxel_sizes` are those of the training volumes."""
    yield from _geometry_problems(run, voxel_sizes)
    yield from _network_problems(run)
    loss, output = run.loss.name, run.geometry.output_fov
    if min(output[1:]) < (least := _SMALLEST_OUTPUT.get(loss, 1)):
        yield f"loss.name: {loss} needs an output of {least} or more in y and x, not {output}."
    if loss == "ot" and output[0] > 1:
        yield f"loss.name: ot is for 2-D networks such as the tracer, not for {list(output)}."
    if loss == "ot" and not importlib.util.find_spec("ot"):
        yield "loss.name: ot needs POT. Install ffnflow's extra `ot`."


def _geometry_problems(run: FfnRun, voxel_sizes: Mapping[str, VoxelSize | None]) -> Iterator[str]:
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
    for volume, voxel_size in voxel_sizes.items():
        kinds, axes = geometry.axis_kinds(voxel_size), run.augment.permute or ()
        if len({kinds[axis] for axis in axes}) > 1:
            yield (
                f"augment.permute: the axes {', '.join('zyx'[axis] for axis in axes)} differ in "
                f"fov {list(geometry.fov)}, deltas {list(geometry.deltas)} or the voxel size of "
                f"{volume!r}. Swap only axes that are alike."
            )
            break


def _network_problems(run: FfnRun) -> Iterator[str]:
    model = run.model
    if isinstance(model, CustomNetwork):
        package = model.network.replace(":", ".").split(".")[0]
        in_project = importlib.machinery.PathFinder.find_spec(package, [str(Path.cwd())])
        if not (in_project or importlib.util.find_spec(package)):
            yield f"model.network: {package} is neither installed nor in {Path.cwd()}."
        return
    if model.norm != "batch":
        cure = f"batch norm, and model.norm is {model.norm!r}. Use a network with `norm: batch`."
        if model.adaptive_norm:
            yield f"model.adaptive_norm: this adapts {cure}"
        if run.optimizer.trainable == "norm_statistics":
            yield f"optimizer.trainable: norm_statistics refits {cure}"
    if isinstance(model, TracerNetwork):
        if run.geometry.fov[0] != 1:
            yield f"model.fov: the tracer is 2-D; use {[1, *run.geometry.fov[1:]]}."
        if (model.attention_block or 0) >= model.depth:
            yield f"model.attention_block: {model.attention_block} is not below model.depth."
