"""Everything that one job of each rule is told. A stage never sees the rest of the config."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from ffnflow import layout
from ffnflow.geometry import Vec3
from ffnflow.settings.base import Settings, canonical_json
from ffnflow.settings.mask import SparseDraw
from ffnflow.settings.runs import AnyRun
from ffnflow.settings.segmentation import BlockSettings, PredictionSettings
from ffnflow.settings.stages import CoordinateRules, PartitionRules, ReportSettings, Sphere
from ffnflow.settings.volumes import SkeletonSource, VolumeSource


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

    def saved_work(self) -> Iterable[Path]:
        """Files that another try would go on from."""
        return ()

    def argument(self) -> str:
        return canonical_json(self.changed())

    def fingerprint(self) -> str:
        return canonical_json({"revision": self.revision, **self.changed(self.untracked)})


class ExampleJob(Job):
    rule = "make_example"


class StagingJob(Job):
    rule = "stage_volume"

    references: dict[str, str]  # by the volume's key
    box: str  # the part of those that have the image's shape
    image_shape: Vec3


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
    # For a mask run: keep each voxel's label, or with `sparse` whether one above 0 is in `radius`.
    classes: int | None = None
    sparse: bool = False


class CoordinateJob(Job):
    rule = "build_coordinates"
    uses_mpi = True

    partitions: dict[str, Path]  # by volume
    rules: CoordinateRules
    sparse: SparseDraw | None = None
    seed: int


class HeldOutJob(Job):
    rule = "choose_held_out"

    # An FFN's centres come from partitions, by role and volume, and keep a margin.
    partitions: dict[str, dict[str, Path]] = {}
    margin: Vec3 = (0, 0, 0)
    # Those of a U-Net are the middles of tiles.
    volumes: dict[str, list[VolumeSource]] = {}
    tile: Vec3 | None = None
    needs_objects: bool = False
    patches: int
    seed: int


class TrainJob(Job):
    rule = "train_model"
    uses_mpi = uses_tensorflow = saves_on_signal = True
    untracked = {"run": {"records", "segmentation"}}

    run: AnyRun
    volumes: list[str]
    manifest: Path | None = None  # an affinity run has no coordinates
    initial_model: Path | None = None
    seed: int

    def saved_work(self) -> Iterable[Path]:
        return layout.RunFiles(self.label).checkpoints.glob("*/step-*.npz")


class AdoptJob(Job):
    rule = "adopt_model"
    untracked = {"run": {"records", "segmentation"}}

    run: AnyRun
    model: Path


class EvaluateJob(Job):
    rule = "evaluate_model"
    uses_tensorflow = True
    untracked = {"run": {"records"}}

    run: AnyRun  # from the config, which alone may name code to import
    checkpoints: int
    max_step: int | None = None
    batch_size: int
    # For a run that segments:
    segmented: dict[str, list[str]] = {}  # volumes, by role
    skeletons: dict[str, SkeletonSource] = {}  # by volume
    choose_by: str = "voi"
    initial_model: Path | None = None  # for a threshold to fall back on

    def saved_work(self) -> Iterable[Path]:
        return layout.RunFiles(self.label).fragments.glob("*.h5")


class PredictJob(Job):
    rule = "predict_volume"
    uses_mpi = uses_tensorflow = saves_on_signal = True

    model: Path
    network: str | None = None  # code that the config allows the model to import
    volume: VolumeSource
    settings: PredictionSettings = PredictionSettings()

    def saved_work(self) -> Iterable[Path]:
        folder = layout.unfinished(layout.prediction(self.label).resolve())
        return folder.glob(f"*/journals/tiles/{layout.JOURNALS}")


class BlockJob(Job):
    uses_mpi = saves_on_signal = True
    untracked = {"settings": {"batch_size"}}
    journals: ClassVar[tuple[str, ...]]

    segmentation: str  # `<run>/<volume>`
    model: Path
    network: str | None = None
    volume: VolumeSource
    settings: BlockSettings = BlockSettings()
    share: tuple[int, int] = (0, 1)  # (k, K) stands for the blocks k, k + K, …

    @property
    def marker(self) -> Path:
        """The declared output. Snakemake would delete the real ones before a retry."""
        return layout.job_marker(self.rule, self.label)

    def saved_work(self) -> Iterable[Path]:
        folder = layout.unfinished(layout.segmentation(self.segmentation).resolve())
        own = layout.JOURNALS.replace("*", f"{self.share[0]}-*")  # the other jobs' is no progress
        return [file for place in self.journals for file in folder.glob(f"*/{place}/{own}")]


class NetworkBlockJob(BlockJob):
    rule = "segment_blocks"
    journals = ("journals/network",)
    uses_tensorflow = True


class FragmentBlockJob(BlockJob):
    rule = "fragment_blocks"
    journals = ("journals/watershed",)


class StitchJob(BlockJob):
    rule = "stitch_blocks"
    journals = ("journals/graph", "journals/fragments", "labels-*")

    @property
    def marker(self) -> Path:
        return layout.segmentation_marker(self.label)


class ProbeJob(Job):
    """That of `ffnflow doctor`, which asks for what a training would."""

    rule = TrainJob.rule


class ReportJob(Job):
    rule = "write_report"

    settings: ReportSettings = ReportSettings()
    manifests: dict[str, Path | None]  # by run
    roles: dict[str, str]  # by volume
    skeletons: dict[str, SkeletonSource] = {}  # by volume
    volumes: dict[str, list[str]]  # by run
    sections: dict[str, Any]  # the top-level settings that no output records
    labels: dict[str, list[str]]  # of the jobs of some rules, to find their time and memory
