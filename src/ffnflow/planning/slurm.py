"""What each job asks SLURM for, and the line that starts its ranks there."""

import math
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ffnflow.errors import UserError
from ffnflow.planning.launch import OneMachine, script_call
from ffnflow.planning.plan import PlannedJob
from ffnflow.planning.retries import Retries
from ffnflow.settings.jobs import CoordinateJob
from ffnflow.settings.site import Site

# `mpi` is empty, which makes the plugin leave the tasks and srun to us. Its own rules for MPI jobs
# refuse one task on a node, and multiply tasks by GPUs.
RESOURCES = (
    *("mpi", "nodes", "tasks", "tasks_per_gpu", "cpus_per_task", "mem_mb", "runtime"),
    *("gres", "gpu", "gpu_model", "slurm_account", "slurm_partition", "slurm_extra"),
)
_JOB_NAME_PREFIX = "ffnflow_"  # from slurm-jobname-prefix in the profile
_GROWTH = 1.5  # of memory and time, after each unexplained kill


@dataclass(frozen=True)
class _Shape:
    nodes: int
    ranks_per_node: int
    cores: int  # for each rank
    on_gpus: bool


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
        launcher = site.launcher.format(
            nodes=shape.nodes,
            ranks=planned.ranks,
            ranks_per_node=shape.ranks_per_node,
            cores=shape.cores,
        )
        script = script_call(planned, shape.cores, shape.on_gpus and not self._allow_cpu)
        call = shlex.join([site.python or sys.executable, *script])
        # Module systems read unset variables, which Snakemake's strict shell forbids.
        setup = ["set +u", *site.setup] if site.setup else []
        return "\n".join([*setup, " ".join(filter(None, [launcher, site.container, call]))])

    def resources(self, planned: PlannedJob) -> dict[str, int | str | None]:
        site, shape = self.site, self._shape(planned)
        rule, growth = site.rules[planned.job.rule], _GROWTH ** self.retries.kills(planned.job)
        partition = site.gpu_partition if shape.on_gpus else site.cpu_partition
        memory = shape.ranks_per_node * (rule.memory_mb + math.ceil(planned.data_bytes / 2**20))
        if growth > 1:
            most = min(site.max_memory_mb, _largest_node_mb(partition) or site.max_memory_mb)
            memory = max(memory, min(round(memory * growth), most))
        options = [f"--ntasks-per-node={shape.ranks_per_node}"]
        if planned.job.saves_on_signal:
            options.append(f"--signal=USR1@{site.warning_seconds}")
        request: dict[str, int | str | None] = {
            "mpi": "",
            "nodes": shape.nodes,
            "tasks": shape.nodes * shape.ranks_per_node,
            "cpus_per_task": shape.cores,
            "mem_mb": memory,
            "runtime": min(round((rule.minutes or site.time_limit) * growth), site.time_limit),
            "slurm_account": site.account,
            "slurm_partition": partition,
        }
        if shape.on_gpus:
            on_a_node = ":".join(filter(None, [site.gpu_type, str(shape.ranks_per_node)]))
            request["tasks_per_gpu"] = 0
            if site.gpu_option == "gres":
                request["gres"] = f"gpu:{on_a_node}"
            else:
                request |= {"gpu": request["tasks"], "gpu_model": site.gpu_type}
                options.append(f"--gpus-per-node={on_a_node}")  # or four could be placed 3 + 1
        return {**request, "slurm_extra": " ".join(options)}

    def _shape(self, planned: PlannedJob) -> _Shape:
        site, rule = self.site, self.site.rules[planned.job.rule]
        on_gpus = rule.place == "gpu" and site.gpus_per_node > 0
        if isinstance(planned.job, CoordinateJob):
            nodes = min(site.coordinate_nodes, planned.ranks)
        else:
            nodes = math.ceil(
                planned.ranks / (site.gpus_per_node if on_gpus else site.cpu_workers_per_node)
            )
        return _Shape(nodes, math.ceil(planned.ranks / nodes), rule.cores, on_gpus)

    def end_leftover_jobs(self) -> None:
        """Called with the workflow's lock held, so these belong to a Snakemake that has died."""
        if leftovers := _jobs_in(Path.cwd()):
            self._say(f"Ending the jobs that a killed Snakemake left: {', '.join(leftovers)}.")
            subprocess.run(["scancel", *leftovers], check=False)  # one may have just ended
            while _jobs_in(Path.cwd()):
                time.sleep(1)


def _ask(*command: str) -> list[str]:
    try:
        return subprocess.run(
            command, check=True, capture_output=True, text=True
        ).stdout.splitlines()
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or error
        raise UserError(f"SLURM does not answer `{shlex.join(command)}`: {cause}") from None


def _jobs_in(folder: Path) -> list[str]:
    rows = (row.split("|", 2) for row in _ask("squeue", "--me", "--noheader", "--format=%i|%j|%Z"))
    return [
        id_
        for id_, name, where in rows
        if name.startswith(_JOB_NAME_PREFIX) and Path(where) == folder
    ]


def _largest_node_mb(partition: str | None) -> int:
    """A larger request would be refused outright. 0 if unknown."""
    try:
        rows = [row.split() for row in _ask("sinfo", "--exact", "--noheader", "--format=%P %m")]
    except UserError:
        return 0
    names = (
        partition.split(",") if partition else [name[:-1] for name, _ in rows if name[-1] == "*"]
    )
    return max((int(memory) for name, memory in rows if name.rstrip("*") in names), default=0)
