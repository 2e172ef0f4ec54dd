"""What surrounds every stage: the MPI world, signals, logging, and how a failure ends."""

import argparse
import gc
import importlib
import logging
import os
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from ffnflow.artifacts.outcomes import Outcome
from ffnflow.errors import InterruptedRun, UserError
from ffnflow.runtime.comm import Comm, connect
from ffnflow.runtime.lock import Locked
from ffnflow.settings.jobs import Job

_EXIT_STATUS = {"crashed": 1, "refused": 2, "progressed": 75, "stalled": 75}


@dataclass(frozen=True)
class Machine:
    """What a job was granted. None of it changes the job's result."""

    comm: Comm
    threads: int  # for each rank
    needs_gpu: bool = False
    stop_request: threading.Event = field(default_factory=threading.Event)

    def listen_for_stop(self) -> None:
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.stop_request.set())


def share_of_cores(comm: Comm) -> int:
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(usable // comm.local_size, 1)


def was_given_gpu() -> bool:
    """For a stage that is run by hand, inside the user's own SLURM job."""
    return any(os.environ.get(key) for key in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"))


def run_script(job_type: type[Job]) -> None:
    """The entry point of a rule's script."""
    parser = argparse.ArgumentParser(
        description=f"Run one job of the rule {job_type.rule}.", fromfile_prefix_chars="@"
    )
    parser.add_argument("--ranks", type=int, default=1, help="the MPI world size to insist on")
    parser.add_argument("--threads", type=int, default=1, help="cores for each rank")
    parser.add_argument("--needs-gpu", action="store_true", help="stop if no GPU is visible")
    parser.add_argument("job", type=job_type.model_validate_json, help="its settings, as JSON")
    arguments = parser.parse_args()
    with guarded(arguments.job) as comm:
        if comm.size != arguments.ranks:
            raise UserError(
                f"{job_type.rule} was planned for {arguments.ranks} ranks, but MPI sees a world "
                f"of {comm.size}. Check the launcher: mpich needs its own mpiexec or "
                "`srun --mpi=pmi2`."
            )
        run_job(arguments.job, Machine(comm, arguments.threads, arguments.needs_gpu))


def run_job(job: Job, machine: Machine) -> None:
    """Every rank calls this. A stage that does not use MPI runs on rank 0."""
    comm, started, cpu_started = machine.comm, time.monotonic(), time.process_time()
    if job.saves_on_signal:
        machine.listen_for_stop()
    if job.uses_tensorflow:
        import_tensorflow()
    if job.uses_mpi or comm.rank == 0:
        stage = getattr(importlib.import_module(f"ffnflow.stages.{job.rule}"), job.rule)
        stage(job, machine if job.uses_mpi else replace(machine, comm=Comm()))
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    usage = comm.allgather((time.process_time() - cpu_started, peak_mb))
    if comm.rank == 0:
        cpu_seconds, peaks = zip(*usage, strict=True)
        seconds = time.monotonic() - started
        Outcome("done", "", comm.size, seconds, sum(cpu_seconds), max(peaks)).write(job.outcome)


def import_tensorflow() -> None:
    """Import it without the notices that it prints whatever its log level."""
    if "tensorflow" in sys.modules or os.environ["TF_CPP_MIN_LOG_LEVEL"] != "3":
        return
    saved = os.dup(2)
    gc.disable()  # its objects live for good, and searching them for garbage takes two seconds
    with open(os.devnull, "w") as silence:
        os.dup2(silence.fileno(), 2)
        try:
            importlib.import_module("tensorflow")
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            gc.freeze()
            gc.enable()


@contextmanager
def guarded(job: Job | None = None) -> Iterator[Comm]:
    """Join the MPI world. A failure on one rank ends them all, with one message."""
    comm = Comm()
    try:
        comm = connect()
        logger = logging.getLogger("ffnflow")
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        logger.setLevel(logging.INFO if comm.rank == 0 else logging.ERROR)
        yield comm
    except KeyboardInterrupt:
        comm.abort(130)
    except Exception as error:
        outcome = _outcome_of(error)
        together = comm.all_failed()
        if comm.rank == 0 or not together:
            print(outcome.message, file=sys.stderr, flush=True)
            if job:
                with suppress(OSError):  # a full disk may be the very failure
                    outcome.write(job.outcome)
        if not together:
            comm.abort(_EXIT_STATUS[outcome.status])
        comm.barrier()  # srun kills the other ranks as soon as one has failed
        sys.exit(_EXIT_STATUS[outcome.status])


def _outcome_of(error: Exception) -> Outcome:
    if isinstance(error, UserError) and not isinstance(error, Locked):
        return Outcome("refused", f"Error: {error}")
    if isinstance(error, InterruptedRun):
        return Outcome("progressed" if error.progressed else "stalled", str(error))
    if isinstance(error, OSError | Locked):  # no bug, and it may pass: a full disk, a lost node
        return Outcome("crashed", f"Error: {error}")
    return Outcome("crashed", "".join(traceback.format_exception(error)))
