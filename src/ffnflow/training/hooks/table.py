"""Hooks that add a line to a file."""

from collections.abc import Mapping
from pathlib import Path

from ffnflow.artifacts.atomic import write_text
from ffnflow.training.hooks.base import Hook, View
from ffnflow.training.learner import Learner


class TableHook(Hook):
    """Writes CSV whose first column is the step."""

    def __init__(self, path: Path, every_steps: int) -> None:
        super().__init__(every_steps)
        self.path = path

    def cut_back(self, step: int) -> None:
        lines = self.path.read_text().splitlines(keepends=True) if self.path.exists() else []
        whole = [line for line in lines if line.endswith("\n")]  # a kill may have torn the last
        write_text(self.path, "".join(line for line in whole if self._step_of(line) <= step))

    def append(self, step: int, values: Mapping[str, float | str]) -> None:
        cells = [one if isinstance(one, int | str) else f"{one:.6g}" for one in values.values()]
        with self.path.open("a") as file:
            if file.tell() == 0:
                print("step", *values, sep=",", file=file)
            print(step, *cells, sep=",", file=file)

    def _step_of(self, line: str) -> int:
        first = line.split(",")[0]
        return int(first) if first.isdigit() else 0


class Curve(TableHook):
    """The learning curve."""

    name = "curve"

    def __init__(self, path: Path, learner: Learner, every_steps: int) -> None:
        super().__init__(path, every_steps)
        self._learner = learner

    def __call__(self, view: View) -> None:
        now = view.progress.now
        course = {"seconds": now.seconds, "fovs": now.totals["fovs"]}
        rate = self._learner.rate(view.step - 1)
        self.append(view.step, {**course, "learning_rate": rate, "loss": view.loss, **view.scores})
