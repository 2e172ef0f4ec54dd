"""How workers share their updates and decisions. Only this module imports Horovod."""

import importlib.util
import operator
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import tensorflow as tf

from ffnflow.comm import Comm
from ffnflow.errors import UserError
from ffnflow.metrics.counts import Counts
from ffnflow.settings.training import RunSettings
from ffnflow.training.learner import Learner
from ffnflow.training.task import Update

T = TypeVar("T")


class Backend:
    """Workers in step: each applies the same averaged gradient to its own copy of the weights."""

    name = "single"

    def __init__(self, comm: Comm, learner: Learner) -> None:
        self.comm, self.learner = comm, learner

    def apply(self, update: Update, step: int) -> int:
        """Returns the number of updates so far."""
        self.learner.apply(update.part, self._average(update.gradient), step)
        return step + 1

    def sum(self, counts: Counts) -> Counts:
        return self.comm.combine(counts, operator.add)

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """A decision taken by one rank alone would deadlock the next collective."""
        return (self.comm.sum(np.array(flags, np.int32)) > 0).tolist()

    def gather(self, value: T) -> list[T]:
        return self.comm.gather(value)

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
        try:
            import horovod.tensorflow as hvd
        except (ImportError, tf.errors.NotFoundError) as error:
            raise UserError(
                f"Horovod does not load ({error}). Build it against this TensorFlow and MPI with "
                "`make setup`, or set the run's backend.name to `mpi`."
            ) from None
        hvd.init()
        if hvd.size() != comm.size:
            raise UserError(
                f"Horovod sees {hvd.size()} ranks and mpi4py {comm.size}. "
                "Build both against the same MPI."
            )
        # Horovod's DistributedOptimizer would silently skip the averaging under Keras 3.
        self._allreduce = hvd.allreduce

    def _average(self, gradient: tf.Tensor) -> tf.Tensor:
        return self._allreduce(gradient, name="gradient")


def create_backend(run: RunSettings, comm: Comm, learner: Learner) -> Backend:
    name = run.backend.name
    if name == "auto":
        has_horovod = importlib.util.find_spec("horovod") is not None
        name = "single" if run.workers == 1 else "horovod" if has_horovod else "mpi"
    return {"single": Backend, "mpi": MpiBackend, "horovod": HorovodBackend}[name](comm, learner)
