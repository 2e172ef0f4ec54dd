"""Runs a command. Each imports what it needs only when it runs."""

import pkgutil

from ffnflow.cli.parser import build_parser
from ffnflow.stages.failures import guarded


def main() -> None:
    parser = build_parser()
    arguments, others = parser.parse_known_args()
    if others and arguments.command != "run":
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    with guarded() as comm:
        arguments.comm, arguments.for_snakemake = comm, others
        pkgutil.resolve_name(f"ffnflow.cli.{arguments.function}")(arguments)
