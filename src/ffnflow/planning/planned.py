"""A job, with what Snakemake and SLURM have to know about it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ffnflow.settings.jobs import Job
from ffnflow.volumes.headers import is_users_folder
from ffnflow.volumes.references import stamp_of

_stamp = functools.cache(stamp_of)  # Snakemake asks several times for each job


def _goes_by_stamp(path: Path) -> bool:
    """Snakemake does not look inside a folder, and takes <a> in a name for a variable."""
    return is_users_folder(path) or "<" in str(path)


@dataclass(frozen=True)
class PlannedJob:
    job: Job
    inputs: list[Path]
    waits_for: Sequence[Path] = ()  # inputs that must exist, but whose change reruns nothing
    ranks: int = 1
    servers: int = 0  # of those ranks; they need no GPU
    data_bytes: int = 0  # an estimate of the memory that each rank needs for its input
    chief_bytes: int = 0  # what rank 0 needs beyond that

    def files(self) -> list[Path]:
        """The inputs that Snakemake watches."""
        return [path for path in self.inputs if not _goes_by_stamp(path)]

    def fingerprint(self) -> str:
        """The param whose change reruns the job."""
        return " ".join([self.job.fingerprint(), *map(_stamp, filter(_goes_by_stamp, self.inputs))])
