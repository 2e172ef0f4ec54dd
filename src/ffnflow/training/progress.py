"""How far a run has come. Checkpoints store this, so hooks need no state of their own."""

from dataclasses import dataclass, field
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
        def plain(mark: Mark) -> dict[str, Any]:
            return {"step": mark.step, "seconds": mark.seconds, "totals": dict(mark.totals)}

        last_calls = {name: plain(mark) for name, mark in self.last_calls.items()}
        return {**plain(self.now), "last_calls": last_calls, "stopped_early": self.stopped_early}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Progress":
        """A model to start from has a step alone."""
        last_calls = {
            name: Mark.from_json(mark) for name, mark in data.get("last_calls", {}).items()
        }
        return Progress(Mark.from_json(data), last_calls, data.get("stopped_early", False))
