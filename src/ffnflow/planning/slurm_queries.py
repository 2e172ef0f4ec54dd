"""Asks SLURM about this project's jobs, and about its nodes."""

import shlex
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ffnflow.errors import UserError
from ffnflow.settings.jobs import Job

_JOB_NAME_PREFIX = "ffnflow_"  # from slurm-jobname-prefix in the profile


class QueuedJob(NamedTuple):
    id: str
    name: str
    state: str
    comment: str
    folder: str


def _ask(*command: str) -> list[str]:
    try:
        done = subprocess.run(command, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or error
        raise UserError(f"SLURM does not answer `{shlex.join(command)}`: {cause}") from None
    return done.stdout.splitlines()


def project_jobs(*options: str) -> list[QueuedJob]:
    """The jobs submitted from this directory, oldest first. By default, unfinished ones."""
    rows = _ask("squeue", "--me", "--noheader", "--sort=i", "--format=%i|%j|%T|%k|%Z", *options)
    jobs = [QueuedJob(*row.split("|", 4)) for row in rows if row.count("|") >= 4]
    return [j for j in jobs if j.name.startswith(_JOB_NAME_PREFIX) and Path(j.folder) == Path.cwd()]


def last_state(job: Job) -> str:
    # As the plugin writes it. In a module, the rule's name may have a prefix.
    comment = f"{job.rule}_wildcards_{job.label}".replace("/", "_")
    with suppress(UserError):
        for queued in reversed(project_jobs("--states=all")):
            if queued.comment.endswith(comment):
                return queued.state
    return "unknown"


def largest_node_mb(partition: str | None) -> int | None:
    """The memory of a partition's largest node. A larger request would be refused outright."""
    try:
        rows = [row.split() for row in _ask("sinfo", "--exact", "--noheader", "--format=%P %m")]
    except UserError:
        return None
    default = [name[:-1] for name, _ in rows if name.endswith("*")]
    names = partition.split(",") if partition else default
    return max((int(memory) for name, memory in rows if name.rstrip("*") in names), default=None)
