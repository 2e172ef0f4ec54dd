"""A folder of checkpoints, one file each."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ffnflow.artifacts.documents import (
    Arrays,
    DamagedFile,
    below,
    prefixed,
    read_archive,
    write_archive,
)
from ffnflow.log import warn

MAIN_PART = "network"  # the part that is evaluated and saved as the model

Checkpoint = tuple[dict[str, Any], Arrays]  # its header and its arrays


def model_weights(state: Arrays) -> Arrays:
    """The weights to evaluate and save, out of a learner's state: the averaged ones, if kept."""
    return below(f"{MAIN_PART}/weights", state) | below(f"{MAIN_PART}/average", state)


def checkpoint_of(weights: Arrays, step: int = 0) -> Checkpoint:
    return {"step": step, "seconds": 0.0}, prefixed(f"learner/{MAIN_PART}/weights", weights)


def evenly_spaced(steps: Sequence[int], most: int) -> list[int]:
    """Up to `most` of the steps, always with the last."""
    places = np.linspace(len(steps) - 1, 0, min(most, len(steps)))
    return [steps[round(place)] for place in places[::-1]]


class Checkpoints:
    """A run's checkpoints. Each header has at least `step`, and the `seconds` of training."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:09d}.npz"

    def steps(self) -> list[int]:
        names = (path.stem.removeprefix("step-") for path in self.folder.glob("step-*.npz"))
        return sorted(int(name) for name in names if name.isdigit())

    def save(self, header: dict[str, Any], arrays: Arrays) -> None:
        write_archive(self.path(header["step"]), "checkpoint", header, arrays)

    def read(self, step: int, prefix: str = "") -> Checkpoint:
        return read_archive(self.path(step), "checkpoint", prefix)

    def read_if_whole(self, step: int, prefix: str = "") -> Checkpoint | None:
        try:
            return self.read(step, prefix)
        except DamagedFile as error:
            warn(f"{error} It is renamed to .damaged and passed over.")
            self.path(step).replace(self.path(step).with_suffix(".damaged"))
            return None

    def newest(self) -> Checkpoint | None:
        return next(filter(None, map(self.read_if_whole, reversed(self.steps()))), None)

    def prune(self, keep_recent: int | None, keep_every_seconds: float) -> None:
        """Keep the newest few, and the first one of each span of training after the first span."""
        spans_kept = {0}
        older = self.steps()[:-keep_recent] if keep_recent else []
        for step in older:
            if not (whole := self.read_if_whole(step, "header")):
                continue
            span = int(whole[0]["seconds"] / keep_every_seconds) if keep_every_seconds else 0
            if span in spans_kept:
                self.path(step).unlink()
            spans_kept.add(span)
