"""Saving the whole state of a run, and resuming from it."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from ffnflow.artifacts.checkpoints import Checkpoint, Checkpoints
from ffnflow.artifacts.documents import Arrays, below, prefixed
from ffnflow.log import log
from ffnflow.settings.training import RecordSettings
from ffnflow.training.backends import Backend
from ffnflow.training.examples import Slots
from ffnflow.training.hooks.base import Hook, View
from ffnflow.training.learner import check_finite
from ffnflow.training.progress import Progress


class Saver(Hook):
    """Writes checkpoints. It is the last hook, so that each implies the records up to its step."""

    name = "checkpoint"
    on_all_ranks = True
    at_interruption = True

    def __init__(self, checkpoints: Checkpoints, backend: Backend, records: RecordSettings) -> None:
        super().__init__(records.checkpoint_steps, records.checkpoint_seconds)
        self.at_end = True
        self._checkpoints, self._backend, self._records = checkpoints, backend, records

    def __call__(self, view: View) -> None:
        comm, arrays = self._backend.comm, prefixed("learner", self._backend.state())
        slots = [slot for worker in comm.gather(view.stream.state()) for slot in worker]
        if comm.rank != 0:
            return
        # The gradient is checked at each step, but a finite one can still overflow a weight.
        check_finite(all(np.isfinite(array).all() for array in arrays.values()), view.step - 1)
        for number, slot in enumerate(slots):
            arrays |= prefixed(f"slots/{number}", slot)
        self._checkpoints.save(view.progress.to_json(), arrays)
        self._checkpoints.prune(self._records.keep_recent, 3600 * self._records.keep_every_hours)


def resume(
    checkpoints: Checkpoints, initial: Checkpoint | None, backend: Backend, slots: Slots
) -> tuple[Progress, Slots, list[Arrays]]:
    """Rank 0 reads the newest whole checkpoint, and every rank follows it.

    Returns the progress, this worker's slots, and the examples that were in flight in them.
    """
    comm, progress = backend.comm, Progress()
    saved: dict[int, Arrays] = defaultdict(dict)
    start = (checkpoints.newest() or initial) if comm.rank == 0 else None
    if start:
        header, arrays = start
        progress = Progress.from_json(header)
        source = "The model to start from" if start is initial else checkpoints.folder
        backend.learner.restore(below("learner", arrays), source)
        for name, array in below("slots", arrays).items():
            number, key = name.split("/", 1)
            saved[int(number)][key] = array
        if progress.now.step:
            log.info(f"Resuming from step {progress.now.step}.")
    # With another global batch, as `compat train` allows, the stream goes on past those examples.
    first = max((int(slot["index"]) + 1 for slot in saved.values()), default=0)
    kept = [saved[number] for number in range(slots.total)] if len(saved) == slots.total else []
    size = slots.batch_size
    in_flight = comm.scatter([kept[worker * size :][:size] for worker in range(comm.size)])
    progress, first, state = comm.broadcast((progress, first, backend.learner.state()))
    backend.restore(state, progress.now.step)
    return progress, replace(slots, first=first), in_flight
