"""The learning curve, as CSV."""

import csv
from collections.abc import Mapping
from pathlib import Path

from ffnflow.io.atomic import write_text
from ffnflow.training.hooks.base import Hook, View
from ffnflow.training.learner import Learner


class StepTable:
    """A CSV file whose first column is the step."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def cut_back(self, step: int) -> None:
        """Drop the rows that a resumed run will write again, and a last line torn by a kill."""
        lines = self.path.read_text().splitlines(keepends=True) if self.path.exists() else []
        whole = [line for line in lines if line.endswith("\n")]
        rows = [row for row in whole[1:] if int(row.split(",")[0]) <= step]
        write_text(self.path, "".join(whole[:1] + rows))

    def append(self, step: int, values: Mapping[str, float]) -> None:
        with self.path.open("a", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            if file.tell() == 0:
                writer.writerow(["step", *values])
            writer.writerow(
                [step, *(v if isinstance(v, int) else f"{v:.6g}" for v in values.values())]
            )


class Curve(Hook):
    name = "curve"

    def __init__(self, table: StepTable, learner: Learner, every_steps: int) -> None:
        super().__init__(every_steps)
        self._table, self._learner = table, learner

    def __call__(self, view: View) -> None:
        now = view.progress.now
        course = {"seconds": now.seconds, "fovs": now.totals["fovs"]}
        rate = self._learner.rate(view.step - 1)
        self._table.append(
            view.step, {**course, "learning_rate": rate, "loss": view.loss, **view.scores}
        )
