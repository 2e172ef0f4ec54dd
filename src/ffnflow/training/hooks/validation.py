"""Scores the validation patches while training goes on."""

from contextlib import closing
from pathlib import Path

from ffnflow.artifacts.checkpoints import MAIN_PART, model_weights
from ffnflow.log import log
from ffnflow.models import weights
from ffnflow.training import loop
from ffnflow.training.backends import Backend
from ffnflow.training.examples import Examples, Slots
from ffnflow.training.hooks.base import View
from ffnflow.training.hooks.table import TableHook
from ffnflow.training.trainable import Trainable


class Validation(TableHook):
    """The workers share the patches. `twin` is a second copy of the task, so that neither the
    averaged weights nor adaptive batch norm touch the network being trained."""

    name = "validation"
    on_all_ranks = True

    def __init__(
        self,
        path: Path,
        every_steps: int,
        twin: Trainable,
        examples: Examples,
        backend: Backend,
        slots: Slots,
    ) -> None:
        super().__init__(path, every_steps)
        self._twin, self._examples, self._backend, self._slots = twin, examples, backend, slots

    def __call__(self, view: View) -> None:
        twin, backend = self._twin, self._backend
        arrays = backend.comm.broadcast(model_weights(backend.state()))
        weights.assign(twin.parts[MAIN_PART].network.weights, arrays, "The run")
        with closing(twin.stream(self._examples, self._slots, training=False)) as stream:
            scores = twin.scores(backend.sum(loop.evaluate(twin, stream)))
        if backend.comm.rank == 0:
            self.append(view.step, scores)
            shown = "  ".join(f"{key} {scores[key]:.3f}" for key in twin.headline)
            log.info(f"step {view.step} on validation: {shown}")
