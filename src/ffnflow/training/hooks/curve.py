"""The learning curve."""

from pathlib import Path

from ffnflow.training.hooks.base import View
from ffnflow.training.hooks.table import TableHook
from ffnflow.training.learner import Learner


class Curve(TableHook):
    name = "curve"

    def __init__(self, path: Path, learner: Learner, every_steps: int) -> None:
        super().__init__(path, every_steps)
        self._learner = learner

    def __call__(self, view: View) -> None:
        now = view.progress.now
        course = {"seconds": now.seconds, "fovs": now.totals["fovs"]}
        rate = self._learner.rate(view.step - 1)
        self.append(view.step, {**course, "learning_rate": rate, "loss": view.loss, **view.scores})
