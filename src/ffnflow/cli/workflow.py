"""`ffnflow run`, which becomes Snakemake. It imports little, since that starts Python again."""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

from ffnflow import layout
from ffnflow.settings.yaml_files import read_yaml

_CHOOSES_CORES = ("-c", "-j", "-e", "--cores", "--jobs", "--executor", "--profile")


def run_workflow(arguments: argparse.Namespace) -> NoReturn:
    options, restart, path = list(arguments.for_snakemake), arguments.restart, None
    if options and (options[0].endswith((".yaml", ".yml", ".json")) or _is_config(options[0])):
        path = Path(options.pop(0))
    data = read_yaml(path or layout.shipped("config/config.yaml"))
    if restart or "volumes" not in data:  # without them, it would pass for changes to the example
        from ffnflow.settings.config import parse_config

        config = parse_config(data, str(path))
    if restart:
        # The workflow does it once it has its lock, so a dry run or a refused start moves nothing.
        os.environ[layout.RESTART_VARIABLE] = " ".join(map(config.checked_run, restart))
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
