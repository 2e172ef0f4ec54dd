"""A job's record of how it ended. Retries and the report read it; a killed job leaves none."""

from pathlib import Path
from typing import Literal

from ffnflow.artifacts.documents import Document


class Outcome(Document):
    kind = "outcome"

    status: Literal["done", "progressed", "stalled", "refused", "crashed"]
    message: str = ""
    ranks: int = 1
    seconds: float = 0
    cpu_seconds: float = 0  # of all ranks
    peak_mb: float = 0  # of the largest rank

    @staticmethod
    def if_written(path: Path) -> "Outcome | None":
        written = path.exists() and path.stat().st_size  # Snakemake creates missing logs, empty
        return Outcome.read(path) if written else None
