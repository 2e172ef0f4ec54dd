"""A run of any task."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from ffnflow.settings.affinity import AffinityRun
from ffnflow.settings.base import chosen_by, given_value
from ffnflow.settings.ffn import FfnRun
from ffnflow.settings.mask import MaskRun

TaskName = Literal["ffn", "mask", "affinity"]


def _run_class(section: Any, classes: Sequence[type]) -> type:
    task, names = given_value(section, "task", "ffn"), get_args(TaskName)
    if task not in names:
        raise ValueError(f"task: found {task!r}; use 'ffn', 'mask' or 'affinity'")
    return classes[names.index(task)]


Run = FfnRun | MaskRun | AffinityRun  # in the order of TaskName
AnyRun = Annotated[Run, chosen_by(_run_class)]
