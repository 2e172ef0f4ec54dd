"""Ends a run whose training patches have become good enough."""

from ffnflow.log import log
from ffnflow.settings.training import EarlyStop
from ffnflow.training.hooks.base import Hook, View


class EarlyStopper(Hook):
    name = "early_stop"

    def __init__(self, settings: EarlyStop) -> None:
        super().__init__(settings.every_steps)
        self.at_end, self._settings = False, settings

    def is_ready(self, view: View) -> bool:
        return view.counts["patches"] >= self._settings.min_patches

    def __call__(self, view: View) -> bool:
        precision, recall = (view.scores[key] for key in view.trainable.headline[:2])
        enough = min(precision, recall) > self._settings.score
        if enough:
            log.info(
                f"Stopping early at step {view.step}, with precision {precision:.3f} and "
                f"recall {recall:.3f} on the training patches."
            )
        return enough
