"""Collective operations, for one process or for MPI ranks. Only this module imports mpi4py."""

import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

import numpy as np

from ffnflow.errors import UserError

T = TypeVar("T")

# Where launchers state how many processes they started: MPICH, Open MPI, srun.
_LAUNCHER_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


class Comm:
    """A world of one process. Every rank has to call each method, in the same order."""

    rank = 0
    size = 1
    local_rank = 0  # among the ranks of this machine
    local_size = 1

    def broadcast(self, value: T) -> T:
        return value

    def ask_chief(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call the function on rank 0 alone, and give every rank its result."""
        return self.broadcast(function(*arguments) if self.rank == 0 else cast(T, None))

    def scatter(self, values: Sequence[T]) -> T:
        """Rank r receives item r of rank 0's values."""
        return values[0]

    def gather(self, value: T) -> list[T]:
        """All values on rank 0, and none elsewhere."""
        return [value]

    def allgather(self, value: T) -> list[T]:
        return [value]

    def alltoall(self, values: Sequence[T]) -> list[T]:
        """Send item r to rank r."""
        return list(values)

    def combine(self, value: T, operation: Callable[[T, T], T]) -> T:
        """Reduce over all ranks, and give each the result."""
        return value

    def sum(self, array: np.ndarray) -> np.ndarray:
        return array

    def barrier(self) -> None:
        pass

    def split(self, group: int) -> "Comm":
        """The ranks that name the same group, in their present order."""
        return self

    def send(self, value: Any, rank: int) -> None:
        raise NotImplementedError("A lone process has nobody to talk to.")

    def receive(self, rank: int | None = None) -> tuple[int, Any]:
        """The sender and the value of the next message, from this rank or from any."""
        raise NotImplementedError("A lone process has nobody to talk to.")

    def all_failed(self) -> bool:
        """Called by a rank that has failed: whether all the others have too."""
        return True

    def abort(self, status: int) -> NoReturn:
        sys.exit(status)


class MpiComm(Comm):
    def __init__(self, communicator: Any = None) -> None:
        from mpi4py import MPI

        self.mpi = MPI.COMM_WORLD if communicator is None else communicator
        self.rank, self.size = self.mpi.rank, self.mpi.size
        machine = self.mpi.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank, self.local_size = machine.rank, machine.size
        self._failures = self.mpi.Dup()  # apart from whatever collective the others wait in

    def broadcast(self, value: T) -> T:
        return self.mpi.bcast(value)

    def scatter(self, values: Sequence[T]) -> T:
        return self.mpi.scatter(values)

    def gather(self, value: T) -> list[T]:
        return self.mpi.gather(value) or []

    def allgather(self, value: T) -> list[T]:
        return self.mpi.allgather(value)

    def alltoall(self, values: Sequence[T]) -> list[T]:
        return self.mpi.alltoall(values)

    def combine(self, value: T, operation: Callable[[T, T], T]) -> T:
        return self.mpi.allreduce(value, op=operation)

    def sum(self, array: np.ndarray) -> np.ndarray:
        total = np.empty_like(array)
        self.mpi.Allreduce(array, total)
        return total

    def barrier(self) -> None:
        self.mpi.Barrier()

    def split(self, group: int) -> Comm:
        return MpiComm(self.mpi.Split(group, self.rank))

    def send(self, value: Any, rank: int) -> None:
        self.mpi.send(value, rank)

    def receive(self, rank: int | None = None) -> tuple[int, Any]:
        from mpi4py import MPI

        status, source = MPI.Status(), MPI.ANY_SOURCE if rank is None else rank
        while not self.mpi.iprobe(source, status=status):
            time.sleep(1e-4)  # MPI's own wait spins, on a core that a worker may need
        return status.source, self.mpi.recv(source=status.source)

    def all_failed(self) -> bool:
        arrivals, deadline = self._failures.Ibarrier(), time.monotonic() + 3
        while not arrivals.Test():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def abort(self, status: int) -> NoReturn:
        time.sleep(0.2)  # the launcher drops output that it has not yet forwarded
        self.mpi.Abort(status)
        sys.exit(status)  # MPI only promises to try


def _unlink_shared_memory() -> None:
    """Remove the files of MPICH's shared memory. Ranks that have mapped it keep it.

    MPICH names them after the SLURM job and step, and removes them only at a clean end. After a
    kill and a requeue, MPI would crash on what was left.
    """
    mapped = Path("/proc/self/maps").read_bytes() if sys.platform == "linux" else b""
    for name in re.findall(rb"/dev/shm/mpich_shm_\w+$", mapped, re.MULTILINE):
        Path(name.decode()).unlink(missing_ok=True)  # the machine's other ranks do the same


def connect() -> Comm:
    """Join the launcher's MPI world. A lone process does not start MPI."""
    launched = next((int(os.environ[key]) for key in _LAUNCHER_SIZES if key in os.environ), None)
    if launched == 1 or (launched is None and "PMIX_RANK" not in os.environ):
        return Comm()
    comm = MpiComm()  # collective, so every rank has mapped its machine's shared memory
    _unlink_shared_memory()
    if launched is not None and comm.size != launched:
        raise UserError(
            f"The launcher started {launched} processes, but MPI sees a world of {comm.size}, so "
            "they would overwrite each other's work. Use the mpiexec that lies next to "
            f"{sys.executable}, or `srun --mpi=pmi2`."
        )
    return comm
