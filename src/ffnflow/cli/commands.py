"""The commands that take a config, or the original tools' files."""

import argparse
import importlib
import logging
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from ffnflow import layout
from ffnflow.errors import UserError, suggest
from ffnflow.planning.launch import mpiexec
from ffnflow.planning.plan import Plan
from ffnflow.planning.snakemake import RESTART_VARIABLE
from ffnflow.runtime.comm import Comm
from ffnflow.settings.config import Config, parse_config
from ffnflow.settings.yaml_files import read_yaml
from ffnflow.stages import checkpoint_folders
from ffnflow.stages.runner import Machine, import_tensorflow, run_job, share_of_cores, was_given_gpu

log = logging.getLogger(__name__)


class Stage(NamedTuple):
    summary: str
    rules: tuple[str, ...]  # the small rules that it relies on, then its own


_BEFORE_A_NETWORK = ("measure_volume", "choose_held_out")
STAGES = {
    "partitions": Stage(
        "Class the voxels of each volume.", ("make_example", "stage_volume", "compute_partitions")
    ),
    "coordinates": Stage("Draw training centres, alone or under mpiexec.", ("build_coordinates",)),
    "train": Stage(
        "Train a run, with one MPI rank a worker.",
        (*_BEFORE_A_NETWORK, "adopt_model", "train_model"),
    ),
    "evaluate": Stage(
        "Choose, save and score a run's model.", (*_BEFORE_A_NETWORK, "evaluate_model")
    ),
    "predict": Stage(
        "Apply a config's models to its volumes, or a mask model to an image. It takes mpiexec.",
        ("predict_volume", "segment_blocks", "fragment_blocks", "stitch_blocks"),
    ),
    "report": Stage("Write the report, summary.json and the tables.", ("write_report",)),
}
COMPAT_TOOLS = ("compute_partitions", "build_coordinates", "train", "train_mask")
_CHOOSES_CORES = ("-c", "-j", "-e", "--cores", "--jobs", "--executor", "--profile")
_RULES_OF_A_RUN = ("choose_held_out", "adopt_model", "train_model", "evaluate_model")
_RULES_OF_VOLUMES = ("measure_volume", "compute_partitions", "build_coordinates")


def _load(path: Path | None) -> Config:
    path = path or layout.shipped("config/config.yaml")
    return parse_config(read_yaml(path), str(path))


def _check_run(name: str, config: Config) -> str:
    if name not in config.runs:
        raise UserError(f"The config has no run {name!r}. {suggest(name, config.runs)}")
    return name


def run_workflow(arguments: Sequence[str], restart: Sequence[str]) -> NoReturn:
    options = list(arguments)
    path = None
    if options and (options[0].endswith((".yaml", ".yml", ".json")) or _is_config(options[0])):
        path = Path(options.pop(0))
    if path or restart:
        data = read_yaml(path or layout.shipped("config/config.yaml"))
        if "volumes" not in data:  # the Snakefile would take it for changes to the example
            parse_config(data, str(path))
    if restart:
        # The workflow does it once it has its lock, so a dry run or a refused start moves nothing.
        config = _load(path)
        os.environ[RESTART_VARIABLE] = " ".join(_check_run(name, config) for name in restart)
        options += ["--forcerun", *(str(layout.RunFiles(run).training) for run in restart)]
    if not any(option.startswith(_CHOOSES_CORES) for option in options):
        options += [] if "SNAKEMAKE_PROFILE" in os.environ else ["--cores", "all"]
    # The workflow has a lock of its own that cannot go stale, so a killed run simply carries on.
    snakefile = ["--nolock", "--rerun-incomplete", "--snakefile", str(layout.shipped("Snakefile"))]
    configfile = ["--configfile", str(path)] if path else []
    os.execv(sys.executable, [sys.executable, "-m", "snakemake", *configfile, *snakefile, *options])


def _is_config(argument: str) -> bool:
    """As opposed to a target: a rule's name, or a file under results/."""
    return Path(argument).is_file() and not Path(argument).is_relative_to(layout.RESULTS)


def run_stage(name: str, path: Path | None, run: str | None, restart: bool, comm: Comm) -> None:
    config = _load(path)
    plan = Plan(config)
    for warning in plan.warnings:
        log.warning(f"Warning: {warning}")
    if name in ("train", "evaluate"):
        if run is None and len(config.runs) > 1:
            raise UserError(f"Choose a run with --run: {', '.join(config.runs)}.")
        run = _check_run(run or next(iter(config.runs)), config)
    if name == "predict" and not any(map(config.applied_to, config.runs)):
        raise UserError(
            "Nothing to predict: that takes a volume of role predict, and a mask run or "
            "segmentation.runs."
        )
    trains = name == "train" and run in plan.labels("train_model")
    if trains and (ranks := plan.job("train_model", str(run)).ranks) != comm.size:
        raise UserError(
            f"Run {run!r} needs {ranks} MPI ranks, and has {comm.size}. Start it with: "
            + shlex.join([*mpiexec(ranks), *sys.argv])
        )
    if restart:
        comm.ask_chief(checkpoint_folders.restart, run)
    machine = Machine(comm, share_of_cores(comm), was_given_gpu() and not config.allow_cpu)
    for rule in STAGES[name].rules:
        for label in plan.labels(rule):
            if rule in _RULES_OF_A_RUN and label != run:
                continue
            if name == "predict" and run and not label.startswith(f"{_check_run(run, config)}/"):
                continue
            planned = plan.job(rule, label)
            missing = next((file for file in planned.inputs if not file.exists()), None)
            if not missing:
                run_job(planned.job, machine)
            elif rule in _RULES_OF_VOLUMES and any(map(config.links, config.volumes)):
                log.info(f"{rule} {label} is left for later: it waits for {missing}.")
            else:
                raise UserError(
                    f"{missing} does not exist yet. The stages run in this order: "
                    f"{', '.join(STAGES)}."
                )


def import_checkpoint(arguments: argparse.Namespace) -> None:
    import_tensorflow()
    from ffnflow.compat.checkpoint import import_checkpoint

    import_checkpoint(
        arguments.prefix,
        arguments.model,
        {key: getattr(arguments, key) for key in ("fov", "deltas", "mean", "stddev", "voxel_size")},
    )


def run_compat(tool: str, flags: Sequence[str], comm: Comm) -> None:
    if tool.startswith("train"):
        import_tensorflow()
    importlib.import_module(f"ffnflow.compat.{tool}").main(
        flags, Machine(comm, share_of_cores(comm))
    )
