"""What surrounds every stage: its receipt, the MPI world, logging, and how a failure ends.

A stage returns any paths that belong to its result, though its rule does not declare them.
"""

import argparse
import logging
import operator
import pkgutil
import resource
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from ffnflow.artifacts.outcomes import Outcome
from ffnflow.artifacts.receipts import Receipt
from ffnflow.errors import InterruptedRun, UserError
from ffnflow.log import log
from ffnflow.runtime.comm import Comm, connect
from ffnflow.runtime.lock import Locked
from ffnflow.runtime.machine import Machine, import_tensorflow
from ffnflow.settings.jobs import ApplyJob, Job

_EXIT_STATUS = {"crashed": 1, "refused": 2, "progressed": 75, "stalled": 75}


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
    """Unless its result is current. Every rank calls this; a stage without MPI runs on rank 0."""
    comm, started, cpu_started = machine.comm, time.monotonic(), time.process_time()
    if job.saves_on_signal:
        machine.listen_for_stop()
    receipt = Receipt(job) if comm.rank == 0 else None
    is_current = receipt and not (job.force or receipt.objections())
    if receipt and job.completes_result and is_current:
        receipt.renew()
    elif receipt and job.completes_result:
        receipt.withdraw()
    if comm.broadcast(is_current):
        log.info(f"{job.rule} {job.label} is up to date.")
        return
    if job.uses_tensorflow and not isinstance(job, ApplyJob):  # those import it if there is work
        import_tensorflow()
    undeclared = None
    if job.uses_mpi or comm.rank == 0:
        name = "apply_model" if isinstance(job, ApplyJob) else job.rule
        stage = pkgutil.resolve_name(f"ffnflow.stages.{name}:{name}")
        undeclared = stage(job, machine if job.uses_mpi else replace(machine, comm=Comm()))
    peak_mb = comm.combine(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, max)
    cpu_seconds = comm.combine(time.process_time() - cpu_started, operator.add)
    if receipt:
        usage: dict[str, Any] = {"seconds": time.monotonic() - started, "cpu_seconds": cpu_seconds}
        Outcome(status="done", ranks=comm.size, peak_mb=peak_mb, **usage).write(job.outcome)
        if job.completes_result:
            receipt.write(undeclared or ())


@contextmanager
def guarded(job: Job | None = None) -> Iterator[Comm]:
    """Join the MPI world. A failure on one rank ends them all, with one message."""
    comm = Comm()
    try:
        comm = connect()
        log.handlers, log.propagate = [logging.StreamHandler()], False
        log.setLevel(logging.INFO if comm.rank == 0 else logging.ERROR)
        yield comm
    except KeyboardInterrupt:
        if comm.rank == 0:
            print("Stopped. The same command does what is left.", file=sys.stderr, flush=True)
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
        return Outcome(status="refused", message=f"Error: {error}")
    if isinstance(error, InterruptedRun):
        return Outcome(status="progressed" if error.progressed else "stalled", message=str(error))
    if isinstance(error, OSError | Locked):  # no bug, and it may pass: a full disk, a lost node
        return Outcome(status="crashed", message=f"Error: {error}")
    return Outcome(status="crashed", message="".join(traceback.format_exception(error)))
