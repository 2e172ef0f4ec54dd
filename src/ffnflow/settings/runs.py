"""A run of any task."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Discriminator, Tag

from ffnflow.settings.affinity import AffinityRun
from ffnflow.settings.ffn import FfnRun
from ffnflow.settings.mask import MaskRun

TaskName = Literal["ffn", "mask", "affinity"]


def _task(value: Any) -> str:
    task = value.get("task", "ffn") if isinstance(value, dict) else getattr(value, "task", "ffn")
    if task not in get_args(TaskName):
        raise ValueError(f"task: found {task!r}; use 'ffn', 'mask' or 'affinity'")
    return f"<{task}>"


Run = FfnRun | MaskRun | AffinityRun
AnyRun = Annotated[
    Annotated[FfnRun, Tag("<ffn>")]
    | Annotated[MaskRun, Tag("<mask>")]
    | Annotated[AffinityRun, Tag("<affinity>")],
    Discriminator(_task),
    BeforeValidator(lambda value: _task(value) and value),
]
