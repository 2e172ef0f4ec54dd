"""What the processes of `support.forked` find imported. None of it has started a thread yet."""

import importlib

from ffnflow.runtime.machine import import_tensorflow

import_tensorflow()
for _name in (
    "snakemake.cli",
    "snakemake.workflow",
    "support",
    "ffnflow.cli.by_hand",
    "ffnflow.cli.applying",
    "ffnflow.stages.train_model",
    "ffnflow.stages.evaluate_model",
    "ffnflow.stages.write_report",
):
    importlib.import_module(_name)
