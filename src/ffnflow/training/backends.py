"""How workers share their updates and decisions. Only this module imports Horovod."""

import operator
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from ffnflow.artifacts.documents import Arrays
from ffnflow.errors import UserError
from ffnflow.metrics.counts import Counts
from ffnflow.runtime.comm import Comm
from ffnflow.training.learner import Learner
from ffnflow.training.trainable import Update


class Backend:
    """Workers in step: each applies the same averaged gradient to its own copy of the weights."""

    name = "single"

    def __init__(self, comm: Comm, learner: Learner) -> None:
        self.comm, self.learner = comm, learner
        self.step = 0  # updates so far

    def restore(self, state: Arrays, step: int) -> None:
        self.learner.restore(state, "The checkpoint")
        self.step = step

    def admits(self) -> bool:
        """Whether this worker computes an update now. If so, its weights are current."""
        return True

    def apply(self, update: Update) -> None:
        self.learner.apply(update.part, self._average(update.gradient), self.step)
        self.step += 1

    def poll(self, flags: Sequence[bool]) -> list[bool]:
        """Like `any`, once a turn. Collectives may follow only a true flag or the last step."""
        return self.any(flags)

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """Each flag, true if any rank has set it. A rank that decided alone would deadlock."""
        return (self.comm.sum(np.array(flags, np.int32)) > 0).tolist()

    def sum(self, counts: Counts) -> Counts:
        return self.comm.combine(counts, operator.add)

    def state(self) -> Arrays:
        """Every worker calls this, and rank 0's result is the run's state."""
        return self._averaged_state(takes_part=True)

    def close(self) -> None:
        pass

    def _averaged_state(self, takes_part: bool) -> Arrays:
        """The state, with batch norm's statistics averaged over the workers that take part."""
        state, workers = self.learner.state(), self.comm.combine(int(takes_part), operator.add)
        for name in self.learner.statistics():
            own = state[name] if takes_part else np.zeros_like(state[name])
            state[name] = self.comm.sum(own) / workers
        return state

    def _average(self, gradient: tf.Tensor) -> tf.Tensor:
        return gradient


class MpiBackend(Backend):
    name = "mpi"

    def _average(self, gradient: tf.Tensor) -> tf.Tensor:
        return tf.constant(self.comm.sum(gradient.numpy()) / self.comm.size)


class HorovodBackend(Backend):
    name = "horovod"

    def __init__(self, comm: Comm, learner: Learner) -> None:
        super().__init__(comm, learner)
        self._allreduce = horovod_average(comm)

    def _average(self, gradient: tf.Tensor) -> tf.Tensor:
        # Horovod's DistributedOptimizer would silently skip the averaging under Keras 3.
        return self._allreduce(gradient)


def horovod_average(comm: Comm) -> Callable[[tf.Tensor], tf.Tensor]:
    try:
        import horovod.tensorflow as hvd
    except (ImportError, tf.errors.NotFoundError) as error:
        raise UserError(
            f"Horovod does not load ({error}). Build it against this TensorFlow and MPI with "
            "`ffnflow add-horovod`, or set the run's backend.name to `mpi`."
        ) from None
    hvd.init()
    if hvd.size() != comm.size:
        raise UserError(
            f"Horovod sees {hvd.size()} ranks and mpi4py {comm.size}. "
            "Build both against the same MPI."
        )
    return lambda vector: hvd.allreduce(vector, name=f"gradient_{len(vector)}")
