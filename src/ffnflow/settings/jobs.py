"""Everything that one job of each rule is told. A stage never sees the rest of the config."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import PlainSerializer, PlainValidator

from ffnflow import layout
from ffnflow.geometry import Vec3
from ffnflow.settings.base import Settings
from ffnflow.settings.mask import SparseDraw
from ffnflow.settings.runs import AnyRun
from ffnflow.settings.segmentation import BlockSettings, ClassSettings
from ffnflow.settings.stages import CoordinateRules, PartitionRules, ReportSettings, Sphere
from ffnflow.settings.volumes import LabelChecks, SkeletonSource, VolumeSource
from ffnflow.stores.addresses import Place, place_of

Work = Literal["none", "for CPUs", "all"]  # what is left of a job
_Input = Annotated[Place, PlainValidator(place_of), PlainSerializer(str, when_used="json")]


class Job(Settings):
    rule: ClassVar[str]  # most also name their module in `stages`
    output_of: ClassVar[Callable[[str], Path]]  # a label's, for a rule with one output
    uses_mpi: ClassVar[bool] = False
    uses_tensorflow: ClassVar[bool] = False
    saves_on_signal: ClassVar[bool] = False
    # False for the jobs that only prepare a result. They share the receipt of the last one.
    completes_result: ClassVar[bool] = True
    revision: ClassVar[int] = 1  # raise it when the same settings and inputs give another result
    untracked: ClassVar[dict[str, Any]] = {}  # fields that do not decide the result

    label: str  # tells the rule's jobs apart, in the names of logs
    inputs: Sequence[_Input] = []  # the files and folders that it reads
    force: bool = False  # make the result again, even if it is current

    @property
    def outputs(self) -> list[Path]:
        """As its rule declares them."""
        return [type(self).output_of(self.label)]

    @property
    def outcome(self) -> Path:
        return layout.outcome(self.rule, self.label)

    @property
    def receipt(self) -> Path:
        return layout.receipt(self.rule, self.label)

    def saved_work(self) -> Iterable[Path]:
        """Files that another try would go on from."""
        return ()


class ExampleJob(Job):
    rule, output_of = "make_example", layout.example


class StagingJob(Job):
    rule, output_of = "stage_volume", layout.staged

    references: dict[str, str]  # by the volume's key
    box: str  # the part of those that have the image's shape
    image_shape: Vec3


class GrowingJob(Job):
    rule, output_of = "grow_skeletons", layout.grown
    uses_tensorflow = True
    untracked = {"model": True}  # it is among the inputs, and moves with the installation

    volume: VolumeSource
    skeletons: SkeletonSource
    model: Path


class StatisticsJob(Job):
    rule, output_of = "measure_volume", layout.statistics
    revision = 2

    volume: VolumeSource
    checks: LabelChecks | None = None  # for a volume that some run uses


class PartitionJob(Job):
    rule, output_of = "compute_partitions", layout.partitions

    volume: VolumeSource
    radius: Vec3 = (0, 0, 0)
    # Voxels are classed by the thickness of their object:
    rules: PartitionRules = PartitionRules()
    ids: tuple[int, ...] | None = None
    spheres: tuple[Sphere, ...] = ()
    # Or they keep their label, or with `sparse` whether one above 0 is within `radius`:
    classes: int | None = None
    sparse: bool = False

    @property
    def border(self) -> Vec3:
        """The rim of the labels that gets no class."""
        return (0, 0, 0) if self.classes else self.radius


class CoordinateJob(Job):
    rule, output_of = "build_coordinates", layout.manifest
    uses_mpi = True

    partitions: dict[str, Path]  # by volume
    rules: CoordinateRules
    sparse: SparseDraw | None = None
    seed: int


class RunJob(Job):
    """Its label is the name of a run."""

    @property
    def files(self) -> layout.RunFiles:
        return layout.RunFiles(self.label)


class HeldOutJob(RunJob):
    rule = "choose_held_out"

    # Centres come from partitions, by role and volume, and keep a margin:
    partitions: dict[str, dict[str, Path]] = {}
    margin: Vec3 = (0, 0, 0)
    # Or they are the middles of tiles:
    volumes: dict[str, list[VolumeSource]] = {}
    tile: Vec3 | None = None
    needs_objects: bool = False
    patches: int
    seed: int

    @property
    def outputs(self) -> list[Path]:
        return [self.files.held_out]


class AdoptJob(RunJob):
    rule = "adopt_model"
    untracked = {"run": {"records", "segmentation"}}

    run: AnyRun
    initial_model: Path | None = None

    @property
    def outputs(self) -> list[Path]:
        return [self.files.training, self.files.curve]


class TrainJob(AdoptJob):
    rule = "train_model"
    uses_mpi = uses_tensorflow = saves_on_signal = True

    volumes: list[str]
    manifest: Path | None = None  # a task may draw its own places
    seed: int

    def saved_work(self) -> Iterable[Path]:
        return self.files.checkpoints.glob("*/step-*.npz")


class EvaluateJob(RunJob):
    rule = "evaluate_model"
    uses_tensorflow = saves_on_signal = True
    revision = 4
    untracked = {"run": {"records"}}

    run: AnyRun  # from the config, which alone may name code to import
    checkpoints: int
    max_step: int | None = None
    batch_size: int
    # For a run that segments:
    segmented: dict[str, list[str]] = {}  # volumes, by role
    skeletons: dict[str, SkeletonSource] = {}  # by volume
    choose_by: str = "voi"
    training_volumes: list[str] = []  # for what a model learns after its network
    initial_model: Path | None = None  # for a threshold to fall back on

    @property
    def outputs(self) -> list[Path]:
        return [self.files.model, self.files.evaluation, self.files.pictures]

    def saved_work(self) -> Iterable[Path]:
        journals = self.files.fragments.glob(f"*/*/{layout.WORK}/*/{layout.journal('*')}")
        return [*self.files.fragments.glob("*.h5"), *journals]


class ApplyJob(Job):
    """Applies a model to a volume, or does a share of one step of that."""

    uses_mpi = saves_on_signal = True
    revision = 3  # a result is made again only if that of its `Method` has been raised too
    untracked = {"share": True, "blocks": {"batch_size"}}
    step: ClassVar[int | None] = None  # of the method, for a job that does a share of one

    result: str  # `<run>/<volume>`
    model: Path
    network: str | None = None  # code that the config allows the model to import
    volume: VolumeSource
    tiles: ClassSettings | None = None  # in place of the model's own `segmentation`
    blocks: BlockSettings | None = None
    share: tuple[int, int] = (0, 1)  # (k, K) stands for the parts k, k + K, …

    @property
    def path(self) -> Path:
        return layout.segmentation(self.result)

    @property
    def outputs(self) -> list[Path]:
        if self.completes_result:
            return super().outputs
        return [layout.job_marker(self.rule, self.label)]

    @property
    def receipt(self) -> Path:
        return layout.receipt(StitchJob.rule, self.result)

    def saved_work(self) -> Iterable[Path]:
        own = layout.journal(f"{self.share[0]}-*")  # that of the other jobs is no progress
        return layout.unfinished(self.path.resolve()).glob(f"*/{layout.WORK}/**/{own}")


class PredictJob(ApplyJob):
    rule, output_of = "predict_volume", layout.prediction
    uses_tensorflow = True

    @property
    def path(self) -> Path:
        return layout.prediction(self.result)

    @property
    def receipt(self) -> Path:
        return layout.receipt(self.rule, self.result)


class NetworkBlockJob(ApplyJob):
    rule, step = "segment_blocks", 0
    uses_tensorflow, completes_result = True, False


class FragmentBlockJob(ApplyJob):
    rule, step = "fragment_blocks", 1
    completes_result = False


class FloodBlockJob(ApplyJob):
    rule, step = "flood_blocks", 1
    uses_tensorflow, completes_result = True, False


class MergeBlockJob(ApplyJob):
    """It takes the octree's leaves off the stitch, which does any that are left."""

    rule, step = "merge_blocks", 2
    completes_result = False


class StitchJob(ApplyJob):
    rule, output_of = "stitch_blocks", layout.segmentation_marker


class ReportJob(Job):
    rule = "write_report"
    revision = 2

    settings: ReportSettings = ReportSettings()
    manifests: dict[str, Path | None]  # by run
    roles: dict[str, str]  # by volume
    skeletons: dict[str, SkeletonSource] = {}  # by volume
    volumes: dict[str, list[str]]  # by run
    sections: dict[str, Any]  # the top-level settings that no output records
    labels: dict[str, list[str]]  # of the jobs of some rules, to find their time and memory
    predicted: dict[str, list[str]]  # volumes, by run; it shows the surveys that exist

    @property
    def outputs(self) -> list[Path]:
        return [layout.REPORT, layout.SUMMARY, layout.TABLES]


class PredictedVolume(Settings):
    result: str  # `<run>/<volume>`
    path: Path
    model: Path
    image: str


class SurveyJob(Job):
    rule = "survey_predictions"
    untracked = {"report": True}

    predicted: list[PredictedVolume]
    report: ReportJob  # which it runs again

    @property
    def outputs(self) -> list[Path]:
        return [layout.SURVEYS]


BY_RULE: dict[str, type[Job]] = {
    job.rule: job
    for job in (
        *(ExampleJob, StagingJob, GrowingJob, StatisticsJob),
        *(PartitionJob, CoordinateJob, HeldOutJob),
        *(AdoptJob, TrainJob, EvaluateJob, ReportJob, SurveyJob),
        *(PredictJob, NetworkBlockJob, FragmentBlockJob, FloodBlockJob, MergeBlockJob, StitchJob),
    )
}
