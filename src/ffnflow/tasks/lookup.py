"""The one place that names the tasks."""

from typing import Any, assert_never

from ffnflow.settings.runs import Run, TaskName
from ffnflow.tasks.affinity.task import AffinityTask
from ffnflow.tasks.ffn.task import FfnTask
from ffnflow.tasks.mask.task import MaskTask
from ffnflow.tasks.task import Task


def task_named(name: TaskName) -> type[Task[Any]]:
    match name:
        case "ffn":
            return FfnTask
        case "mask":
            return MaskTask
        case "affinity":
            return AffinityTask
        case _:
            assert_never(name)


def task_of(run: Run) -> Task[Any]:
    """For a run that planning has resolved."""
    return task_named(run.task)(run)
