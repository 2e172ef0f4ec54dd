"""What each job asks SLURM for, and the line that starts its ranks there."""

import math
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ffnflow.artifacts.receipts import Receipt
from ffnflow.errors import UserError
from ffnflow.planning.launch import OneMachine, script_call
from ffnflow.planning.planned import PlannedJob
from ffnflow.planning.retries import Retries
from ffnflow.planning.slurm_queries import largest_node_mb, last_state, project_jobs
from ffnflow.settings.jobs import CoordinateJob, Job
from ffnflow.settings.site import Site

# `mpi` is empty, which makes the plugin leave the tasks and srun to us. Its own rules for MPI jobs
# refuse one task on a node, and multiply tasks by GPUs.
RESOURCES = (
    *("mpi", "nodes", "tasks", "tasks_per_gpu", "cpus_per_task", "mem_mb", "runtime"),
    *("gres", "gpu", "gpu_model", "slurm_account", "slurm_partition", "slurm_extra"),
)
_FLAGS = {
    "nodes": "nodes",
    "tasks": "ntasks",
    "cpus_per_task": "cpus-per-task",
    "mem_mb": "mem",
    "runtime": "time",
    "gres": "gres",
    "slurm_account": "account",
    "slurm_partition": "partition",
}
_GROWTH = 1.5  # of memory after each unexplained kill, and of time after each timeout


@dataclass(frozen=True)
class _Shape:
    nodes: int
    ranks_per_node: int
    cores: int  # for each rank
    gpus_per_node: int


class Cluster(OneMachine):
    def __init__(self, site: Site, allow_cpu: bool, say: Callable[[str], None]) -> None:
        self.site, self._allow_cpu, self._say = site, allow_cpu, say
        self.retries = Retries(site.retries, say)
        self.login_rules = [name for name, rule in site.rules.items() if rule.place == "login"]

    def threads(self, planned: PlannedJob, cores: int) -> int:
        return self.site.rules[planned.job.rule].cores

    def command(self, planned: PlannedJob, threads: int) -> str:
        if planned.job.rule in self.login_rules:
            return super().command(planned, threads)
        site, shape = self.site, self._shape(planned)
        needs_gpu = shape.gpus_per_node > 0 and not self._allow_cpu
        before, script = script_call(planned, shape.cores, needs_gpu)
        # Module systems read unset variables, which Snakemake's strict shell forbids.
        setup = ["set +u", *site.setup] if site.setup else []
        call = self.launched(planned, [site.python or sys.executable, *script])
        return "\n".join([*setup, *before, call])

    def launched(self, planned: PlannedJob, words: Sequence[str]) -> str:
        """The shell line that runs a command on each of the job's ranks."""
        shape = self._shape(planned)
        launcher = self.site.launcher.format(
            nodes=shape.nodes,
            ranks=planned.ranks,
            ranks_per_node=shape.ranks_per_node,
            cores=shape.cores,
        )
        return " ".join(filter(None, [launcher, self.site.container, shlex.join(words)]))

    def sbatch_options(self, planned: PlannedJob, minutes: int) -> list[str]:
        """The options of sbatch for a job that Snakemake does not submit."""
        request = self.resources(planned) | {"runtime": min(minutes, self.site.time_limit)}
        options = [f"--{flag}={request[key]}" for key, flag in _FLAGS.items() if request.get(key)]
        return [*options, *str(request["slurm_extra"]).split()]

    def resources(self, planned: PlannedJob) -> dict[str, int | str | None]:
        site, shape = self.site, self._shape(planned)
        rule, history = site.rules[planned.job.rule], self.retries.history(planned.job)
        minutes = (rule.minutes or site.time_limit) * _GROWTH**history.timeouts
        partition = site.gpu_partition if shape.gpus_per_node else site.cpu_partition
        workers = math.ceil((planned.ranks - planned.servers) / shape.nodes)
        memory = workers * (rule.memory_mb + math.ceil(planned.data_bytes / 2**20))
        memory += (shape.ranks_per_node - workers) * rule.memory_mb // 2  # servers hold no examples
        memory += min(planned.chief_bytes // 2**20, max(site.max_memory_mb - memory, 0))
        if history.unexplained_kills:
            most = min(site.max_memory_mb, largest_node_mb(partition) or site.max_memory_mb)
            memory = max(memory, min(round(memory * _GROWTH**history.unexplained_kills), most))
        options = [f"--ntasks-per-node={shape.ranks_per_node}"]
        if planned.job.saves_on_signal:
            options.append(f"--signal=USR1@{site.warning_seconds}")
        request: dict[str, int | str | None] = {
            "mpi": "",
            "nodes": shape.nodes,
            "tasks": shape.nodes * shape.ranks_per_node,
            "cpus_per_task": shape.cores,
            "mem_mb": memory,
            "runtime": min(round(minutes), site.time_limit),
            "slurm_account": site.account,
            "slurm_partition": partition,
        }
        if shape.gpus_per_node:
            on_a_node = ":".join(filter(None, [site.gpu_type, str(shape.gpus_per_node)]))
            request["tasks_per_gpu"] = 0
            if site.gpu_option == "gres":
                request["gres"] = f"gpu:{on_a_node}"
            else:
                request |= {"gpu": shape.nodes * shape.gpus_per_node, "gpu_model": site.gpu_type}
                options.append(f"--gpus-per-node={on_a_node}")  # or four could be placed 3 + 1
        return {**request, "slurm_extra": " ".join(options)}

    def _shape(self, planned: PlannedJob) -> _Shape:
        site, rule = self.site, self.site.rules[planned.job.rule]
        on_gpus = rule.place == "gpu" and site.gpus_per_node > 0
        workers = planned.ranks - planned.servers
        if isinstance(planned.job, CoordinateJob):
            nodes = min(site.coordinate_nodes, workers)
        else:
            per_node = site.gpus_per_node if on_gpus else site.cpu_workers_per_node
            nodes = math.ceil(workers / per_node)
        gpus = math.ceil(workers / nodes) if on_gpus else 0
        return _Shape(nodes, math.ceil(planned.ranks / nodes), rule.cores, gpus)

    def allow_another_try(self, job: Job) -> bool:
        """Whether to queue a failed job again."""
        state = last_state(job)
        is_done = job.completes_result and not job.force and not Receipt(job).objections()
        # A job that SLURM has forgotten may well have succeeded. Another try then ends at once.
        return (is_done and state == "unknown") or self.retries.allow_another(job, state)

    def take_over(self, jobs: Iterable[Job], alone: bool) -> None:
        """End what a killed Snakemake left running. `alone`: a lock proves that it is gone."""
        if leftovers := [job.id for job in project_jobs()]:
            if not alone:
                raise UserError(
                    f"The jobs {', '.join(leftovers)} belong to another Snakemake in this folder. "
                    "If it has died, cancel them with scancel and start again."
                )
            self._say(f"Ending the jobs that a killed Snakemake left: {', '.join(leftovers)}.")
            subprocess.run(["scancel", *leftovers], check=False)  # one may have just ended
            while project_jobs():
                time.sleep(1)
        for job in jobs:
            self.retries.start_afresh(job)
