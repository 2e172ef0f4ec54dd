"""The commands that take the original tools' flags and files."""

import argparse
import importlib

from ffnflow.cli.parser import given
from ffnflow.runtime.machine import Machine, import_tensorflow


def import_checkpoint(arguments: argparse.Namespace) -> None:
    import_tensorflow()
    from ffnflow.compat.checkpoint import import_checkpoint

    facts = given(arguments, ("fov", "deltas", "mean", "stddev", "voxel_size"))
    import_checkpoint(arguments.prefix, arguments.model, facts)


def run_compat(arguments: argparse.Namespace) -> None:
    if arguments.tool.startswith("train"):
        import_tensorflow()
    tool = importlib.import_module(f"ffnflow.compat.{arguments.tool}")
    tool.main(arguments.flags, Machine.here(arguments.comm))
