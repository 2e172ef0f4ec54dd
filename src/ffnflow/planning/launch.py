"""The shell line that starts a job."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from ffnflow import layout
from ffnflow.planning.planned import PlannedJob
from ffnflow.settings.base import canonical_json

# Ranks on one machine need no network, and MPICH would otherwise use every interface.
LOOPBACK = ["HYDRA_IFACE=lo", "FI_TCP_IFACE=lo", "UCX_NET_DEVICES=lo"]
_LONGEST_ARGUMENT = 60_000  # Linux allows 128 KiB, and a long id list exceeds that


def mpiexec(ranks: int) -> list[str]:
    """The mpich wheel's own launcher. One on PATH may belong to another MPI."""
    beside_python = Path(sys.executable).with_name("mpiexec")
    return [str(beside_python) if beside_python.exists() else "mpiexec", "-n", str(ranks)]


def script_call(
    planned: PlannedJob, threads: int, needs_gpu: bool = False
) -> tuple[list[str], list[str]]:
    """Shell lines to run first, and the words that follow the interpreter's name."""
    job, before = planned.job, []
    argument = canonical_json(job.changed())
    if len(argument) > _LONGEST_ARGUMENT:
        path = str(job.outcome.with_suffix(".job"))
        before, argument = [f"printf %s {shlex.quote(argument)} > {shlex.quote(path)}"], f"@{path}"
    granted = [f"--ranks={planned.ranks}", f"--threads={threads}"]
    if needs_gpu:
        granted.append("--needs-gpu")
    return before, [str(layout.shipped(f"workflow/scripts/{job.rule}.py")), *granted, argument]


class OneMachine:
    """Jobs that run where Snakemake does."""

    login_rules: Sequence[str] = ()

    def threads(self, planned: PlannedJob, cores: int) -> int:
        """A network takes the whole machine, so that two of them never share a GPU."""
        return cores if planned.job.uses_tensorflow else planned.ranks

    def command(self, planned: PlannedJob, threads: int) -> str:
        ranks = planned.ranks
        launcher = [*LOOPBACK, *mpiexec(ranks)] if ranks > 1 else []
        before, script = script_call(planned, max(threads // ranks, 1))
        return "\n".join([*before, shlex.join([*launcher, sys.executable, *script])])
