"""Saving the whole state of a run, and resuming from it."""

import logging

from ffnflow.comm import Comm
from ffnflow.io.checkpoints import Checkpoints
from ffnflow.io.documents import Arrays, below, prefixed
from ffnflow.settings.training import RecordSettings
from ffnflow.training.backends import Backend
from ffnflow.training.examples import Slots
from ffnflow.training.hooks.base import Hook, View
from ffnflow.training.learner import Learner
from ffnflow.training.progress import Progress
from ffnflow.training.task import Stream

log = logging.getLogger(__name__)


class Saver(Hook):
    """Comes last among the hooks, so that a checkpoint implies the records up to its step."""

    name = "checkpoint"
    on_all_ranks = True
    at_interruption = True

    def __init__(self, checkpoints: Checkpoints, backend: Backend, records: RecordSettings) -> None:
        super().__init__(records.checkpoint_steps, records.checkpoint_seconds)
        self.at_end = True
        self._checkpoints, self._backend, self._records = checkpoints, backend, records

    def __call__(self, view: View) -> None:
        slots = [slot for worker in self._backend.gather(view.stream.state()) for slot in worker]
        if self._backend.comm.rank != 0:
            return
        arrays = prefixed("learner", self._backend.learner.state())
        for number, slot in enumerate(slots):
            arrays |= prefixed(f"slots/{number}", slot)
        self._checkpoints.save(view.progress.to_json(), arrays)
        self._checkpoints.prune(self._records.keep_recent, 3600 * self._records.keep_every_hours)


def resume(
    checkpoints: Checkpoints, comm: Comm, learner: Learner, stream: Stream, slots: Slots
) -> Progress:
    """Rank 0 reads the newest whole checkpoint, if there is one, and every rank follows it."""
    progress, state = Progress(), {}
    shares: list[list[Arrays]] = [[] for _ in range(comm.size)]
    if comm.rank == 0:
        state = learner.state()
        if newest := checkpoints.newest():
            header, arrays = newest
            progress, state = Progress.from_json(header), below("learner", arrays)
            for name, array in below("slots", arrays).items():
                number, key = name.split("/", 1)
                worker, slot = divmod(int(number), slots.batch_size)
                shares[worker] = shares[worker] or [{} for _ in range(slots.batch_size)]
                shares[worker][slot][key] = array
            log.info(f"Resuming from step {progress.now.step}.")
    learner.restore(comm.broadcast(state), checkpoints.folder)
    if share := comm.scatter(shares):
        stream.restore(share)
    return comm.broadcast(progress)
