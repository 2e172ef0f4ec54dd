"""Everything that one job of each rule is told. A stage never sees the rest of the config."""

from pathlib import Path
from typing import Any, ClassVar

from ffnflow import layout
from ffnflow.geometry import Vec3
from ffnflow.settings.base import Settings, canonical_json
from ffnflow.settings.ffn import FfnRun
from ffnflow.settings.stages import CoordinateRules, PartitionRules, ReportSettings, Sphere
from ffnflow.settings.volumes import VolumeSource


class Job(Settings):
    rule: ClassVar[str]  # also names the module in `stages`, its function, and the script
    uses_mpi: ClassVar[bool] = False
    uses_tensorflow: ClassVar[bool] = False
    saves_on_signal: ClassVar[bool] = False
    # Raise this when the stage's results or defaults change. Snakemake does not watch our code.
    revision: ClassVar[int] = 1
    # Fields that reach the stage, but whose change reruns nothing.
    untracked: ClassVar[dict[str, Any]] = {}

    label: str  # tells the rule's jobs apart, in the names of logs

    @property
    def outcome(self) -> Path:
        return layout.outcome(self.rule, self.label)

    def argument(self) -> str:
        return canonical_json(self.changed())

    def fingerprint(self) -> str:
        """The param whose change reruns the job."""
        return canonical_json({"revision": self.revision, **self.changed(self.untracked)})


class ExampleJob(Job):
    rule = "make_example"


class StatisticsJob(Job):
    rule = "measure_volume"

    volume: VolumeSource


class PartitionJob(Job):
    rule = "compute_partitions"

    volume: VolumeSource
    radius: Vec3
    rules: PartitionRules = PartitionRules()
    ids: tuple[int, ...] | None = None
    spheres: tuple[Sphere, ...] = ()


class CoordinateJob(Job):
    rule = "build_coordinates"
    uses_mpi = True

    partitions: dict[str, Path]  # by volume
    rules: CoordinateRules
    seed: int


class HeldOutJob(Job):
    rule = "choose_held_out"

    partitions: dict[str, dict[str, Path]]  # by role and volume
    margin: Vec3
    patches: int
    seed: int


class TrainJob(Job):
    rule = "train_model"
    uses_mpi = uses_tensorflow = saves_on_signal = True
    untracked = {"run": {"records"}}

    run: FfnRun
    volumes: list[str]
    manifest: Path
    initial_model: Path | None = None
    seed: int


class AdoptJob(Job):
    rule = "adopt_model"
    untracked = {"run": {"records"}}

    run: FfnRun
    model: Path


class EvaluateJob(Job):
    rule = "evaluate_model"
    uses_tensorflow = True
    untracked = {"run": True}  # a change to it reruns the training anyway

    run: FfnRun  # from the config, which alone may name code to import
    checkpoints: int
    max_step: int | None = None
    batch_size: int


class ReportJob(Job):
    rule = "write_report"

    settings: ReportSettings = ReportSettings()
    manifests: dict[str, Path | None]  # by run
    roles: dict[str, str]  # by volume
    sections: dict[str, Any]  # the top-level settings that no output records
    labels: dict[str, list[str]]  # of the jobs of some rules, to find their time and memory
