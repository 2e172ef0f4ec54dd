"""What surrounds every stage: its arguments, its receipt, and a record of its time and memory.

A stage returns any paths that belong to its result, though its rule does not declare them.
"""

import argparse
import operator
import pkgutil
import resource
import time
from dataclasses import replace
from typing import Any

from ffnflow.artifacts.outcomes import Outcome
from ffnflow.artifacts.receipts import Receipt
from ffnflow.errors import UserError
from ffnflow.log import log
from ffnflow.runtime.comm import Comm
from ffnflow.runtime.machine import Machine, import_tensorflow
from ffnflow.settings.jobs import ApplyJob, Job
from ffnflow.stages.failures import guarded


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
    with guarded(arguments.job.outcome) as comm:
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
