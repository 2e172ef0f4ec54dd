"""Gathers what the stages left under results/."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ffnflow import layout
from ffnflow.io.documents import Arrays, read_archive, read_json
from ffnflow.io.manifest import Manifest
from ffnflow.io.training import Training


@dataclass(frozen=True)
class RunResult:
    name: str
    training: Training
    manifest: Manifest | None  # a run that only evaluates has none
    curve: pd.DataFrame
    validation_curve: pd.DataFrame
    step: int  # of the checkpoint that became the model
    sweep: list[dict[str, Any]]  # each checkpoint tried on validation
    roles: dict[str, dict[str, Any]]
    pictures: Arrays  # by "role/place", best first

    @staticmethod
    def read(name: str, manifest: Path | None) -> "RunResult":
        files = layout.RunFiles(name)
        training = Training.read(files.training)
        return RunResult(
            name=name,
            training=training,
            manifest=Manifest.read(manifest) if manifest else None,
            validation_curve=read_table(training.folder / layout.VALIDATION_CURVE),
            curve=read_table(files.curve),
            pictures=read_archive(files.pictures, "pictures")[1],
            **read_json(files.evaluation, "evaluation"),
        )

    def scores(self, role: str) -> dict[str, float]:
        return self.roles[role]["scores"] if role in self.roles else {}


def read_table(path: Path) -> pd.DataFrame:
    """A record that was turned off leaves an empty file, or none."""
    written = path.exists() and path.stat().st_size
    return pd.read_csv(path) if written else pd.DataFrame(columns=["step"])
