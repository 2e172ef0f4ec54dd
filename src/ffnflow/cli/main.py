"""Runs a command. Each imports what it needs only when it runs."""

import sys

from ffnflow import layout
from ffnflow.cli import applying, commands
from ffnflow.cli.parser import build_parser
from ffnflow.stages.runner import guarded


def main() -> None:
    parser = build_parser()
    arguments, others = parser.parse_known_args()
    if others and arguments.command != "run":
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    with guarded() as comm:
        match arguments.command:
            case "run":
                sys.exit(commands.run_workflow(others, arguments.restart))
            case "import-checkpoint":
                commands.import_checkpoint(arguments)
            case "predict":
                applying.predict(arguments, comm)
            case "segment":
                applying.segment(arguments, comm)
            case "score":
                applying.score(arguments)
            case "export":
                applying.export(arguments, comm)
            case "view":
                applying.view(arguments)
            case "init":
                from ffnflow.cli.setting_up import init

                init(arguments.folder.expanduser())
            case "add-horovod":
                from ffnflow.cli.setting_up import add_horovod

                add_horovod()
            case "check":
                from ffnflow.cli.check import check

                check(arguments.config or layout.shipped("config/config.yaml"))
            case "inspect":
                from ffnflow.cli.inspect import inspect

                inspect(arguments.file)
            case "doctor":
                from ffnflow.cli.doctor import doctor

                doctor(arguments.profile)
            case "compat":
                commands.run_compat(arguments.tool, arguments.flags, comm)
            case stage:
                commands.run_stage(stage, arguments.config, arguments.run, arguments.restart, comm)
