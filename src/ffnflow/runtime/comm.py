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
    """The ranks of an MPI communicator, or else this process alone.

    Every rank has to call each method, in the same order.
    """

    def __init__(self, mpi: Any = None) -> None:
        self.mpi, self.rank, self.size = mpi, 0, 1
        self.local_rank, self.local_size = 0, 1  # among the ranks of this machine
        if mpi:
            from mpi4py import MPI

            machine = mpi.Split_type(MPI.COMM_TYPE_SHARED)
            self.rank, self.size = mpi.rank, mpi.size
            self.local_rank, self.local_size = machine.rank, machine.size
            self._failures = mpi.Dup()  # apart from whatever collective the others wait in

    def broadcast(self, value: T) -> T:
        return self.mpi.bcast(value) if self.mpi else value

    def ask_chief(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call the function on rank 0 alone, and give every rank its result."""
        return self.broadcast(function(*arguments) if self.rank == 0 else cast(T, None))

    def scatter(self, values: Sequence[T]) -> T:
        """Rank r receives item r of rank 0's values."""
        return self.mpi.scatter(values) if self.mpi else values[0]

    def gather(self, value: T) -> list[T]:
        """All values on rank 0, and none elsewhere."""
        return (self.mpi.gather(value) or []) if self.mpi else [value]

    def allgather(self, value: T) -> list[T]:
        return self.mpi.allgather(value) if self.mpi else [value]

    def alltoall(self, values: Sequence[T]) -> list[T]:
        """Send item r to rank r."""
        return self.mpi.alltoall(values) if self.mpi else list(values)

    def combine(self, value: T, operation: Callable[[T, T], T]) -> T:
        """Reduce over all ranks, and give each the result."""
        return self.mpi.allreduce(value, op=operation) if self.mpi else value

    def sum(self, array: np.ndarray) -> np.ndarray:
        if not self.mpi:
            return array
        total = np.empty_like(array)
        self.mpi.Allreduce(array, total)
        return total

    def barrier(self) -> None:
        if self.mpi:
            self.mpi.Barrier()

    def split(self, group: int) -> "Comm":
        """The ranks that name the same group, in their present order."""
        return Comm(self.mpi.Split(group, self.rank)) if self.mpi else self

    def send(self, value: Any, rank: int) -> None:
        self.mpi.send(value, rank)

    def receive(self, rank: int | None = None) -> tuple[int, Any]:
        """The sender and the value of the next message, from this rank or from any."""
        from mpi4py import MPI

        status, source = MPI.Status(), MPI.ANY_SOURCE if rank is None else rank
        while not self.mpi.iprobe(source, status=status):
            time.sleep(1e-4)  # MPI's own wait spins, on a core that a worker may need
        return status.source, self.mpi.recv(source=status.source)

    def all_failed(self) -> bool:
        """Called by a rank that has failed: whether all the others have too."""
        if not self.mpi:
            return True
        arrivals, deadline = self._failures.Ibarrier(), time.monotonic() + 3
        while not arrivals.Test():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def abort(self, status: int) -> NoReturn:
        if self.mpi:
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
    from mpi4py import MPI

    comm = Comm(MPI.COMM_WORLD)  # collective, so every rank has mapped its machine's shared memory
    _unlink_shared_memory()
    if launched is not None and comm.size != launched:
        raise UserError(
            f"The launcher started {launched} processes, but MPI sees a world of {comm.size}, so "
            "they would overwrite each other's work. Use the mpiexec that lies next to "
            f"{sys.executable}, or `srun --mpi=pmi2`."
        )
    return comm
