"""How far a run has come. Checkpoints store this, so hooks need no state of their own."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ffnflow.metrics.counts import Counts


@dataclass(frozen=True)
class Mark:
    """A moment of the run."""

    step: int = 0
    seconds: float = 0.0  # spent training, over all starts
    totals: Counts = field(default_factory=Counts)  # over all steps and workers

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Mark":
        return Mark(data["step"], data.get("seconds", 0.0), Counts(data.get("totals", {})))


@dataclass
class Progress:
    now: Mark = field(default_factory=Mark)
    last_calls: dict[str, Mark] = field(default_factory=dict)  # by hook
    stopped_early: bool = False

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        return data.pop("now") | data

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Progress":
        """Reads a checkpoint's header. That of a model to start from has a step alone."""
        calls = {name: Mark.from_json(mark) for name, mark in data.get("last_calls", {}).items()}
        return Progress(Mark.from_json(data), calls, data.get("stopped_early", False))
