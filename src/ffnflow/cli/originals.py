"""The commands that take the original tools' flags and files."""

import argparse
import importlib

from ffnflow.runtime.machine import Machine, import_tensorflow


def import_checkpoint(arguments: argparse.Namespace) -> None:
    import_tensorflow()
    from ffnflow.compat.checkpoint import import_checkpoint

    import_checkpoint(
        arguments.prefix,
        arguments.model,
        {key: getattr(arguments, key) for key in ("fov", "deltas", "mean", "stddev", "voxel_size")},
    )


def run_compat(arguments: argparse.Namespace) -> None:
    if arguments.tool.startswith("train"):
        import_tensorflow()
    tool = importlib.import_module(f"ffnflow.compat.{arguments.tool}")
    tool.main(arguments.flags, Machine.here(arguments.comm))
