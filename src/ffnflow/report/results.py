"""Gathers what the stages left under results/."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ffnflow import layout
from ffnflow.artifacts.documents import Arrays, read_archive, read_json
from ffnflow.artifacts.manifest import Manifest
from ffnflow.artifacts.training import Training
from ffnflow.tasks.lookup import task_of
from ffnflow.tasks.task import RUN_LENGTH, VOI, Headline, Task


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
    pictures: Arrays  # such as "validation/patches/0", which is the best

    @staticmethod
    def read(name: str, manifest: Path | None) -> "RunResult":
        files = layout.RunFiles(name)
        training = Training.read(files.training)
        evaluation = read_json(files.evaluation, "evaluation")
        evaluation["roles"] = dict(sorted(evaluation["roles"].items(), reverse=True))  # test last
        return RunResult(
            name=name,
            training=training,
            manifest=Manifest.read(manifest) if manifest else None,
            validation_curve=read_table(training.folder / layout.VALIDATION_CURVE),
            curve=read_table(files.curve),
            pictures=read_archive(files.pictures, "pictures")[1],
            **evaluation,
        )

    @property
    def task(self) -> Task[Any]:
        return task_of(self.training.run)

    @property
    def main_role(self) -> str:
        """Validation, or else test. Empty if the run was not scored."""
        return next(iter(self.roles), "")

    @property
    def segments(self) -> bool:
        """Whether it was scored on whole segmentations."""
        return any("mistakes" in result for result in self.roles.values())

    @property
    def headline(self) -> Headline:
        """What the run is judged by."""
        scores = self.scores(self.main_role)
        return next((one for one in (VOI, RUN_LENGTH) if one.key in scores), self.task.patch_score)

    def scores(self, role: str) -> dict[str, float]:
        return self.roles[role]["scores"] if role in self.roles else {}


def read_table(path: Path) -> pd.DataFrame:
    """Read a curve. A record that was turned off leaves an empty file, or none."""
    written = path.exists() and path.stat().st_size
    return pd.read_csv(path) if written else pd.DataFrame(columns=["step"])
