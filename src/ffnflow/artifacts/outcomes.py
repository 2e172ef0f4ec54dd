"""A job's record of how it ended. Retries and the report read it; a killed job leaves none."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from ffnflow.artifacts.documents import read_json, write_json


@dataclass(frozen=True)
class Outcome:
    status: Literal["done", "progressed", "stalled", "refused", "crashed"]
    message: str = ""
    ranks: int = 1
    seconds: float = 0
    cpu_seconds: float = 0  # of all ranks
    peak_mb: float = 0  # of the largest rank

    def write(self, path: Path) -> None:
        write_json(path, "outcome", asdict(self))

    @staticmethod
    def read(path: Path) -> "Outcome | None":
        written = path.exists() and path.stat().st_size  # Snakemake creates missing logs, empty
        return Outcome(**read_json(path, "outcome")) if written else None
