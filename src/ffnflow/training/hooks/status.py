"""The progress line in the log."""

from datetime import timedelta

from ffnflow.log import log
from ffnflow.training.hooks.base import Hook, View


class StatusLine(Hook):
    name = "status"

    def __init__(self, steps: int, every_seconds: float) -> None:
        super().__init__(every_seconds=every_seconds)
        self._steps = steps

    def __call__(self, view: View) -> None:
        scores = view.scores
        shown = "  ".join(f"{key} {scores[key]:.3f}" for key in view.trainable.headline)
        left = timedelta(seconds=round(max(self._steps - view.step, 0) * view.seconds_per_step))
        log.info(
            f"step {view.step}/{self._steps}  loss {view.loss:.3f}  {shown}  "
            f"{view.fovs_per_second:.0f} FOVs/s  {left} left"
        )
