"""A whole config, and how it is read."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from ffnflow.errors import UserError, suggest
from ffnflow.settings.base import Name, Settings, explained
from ffnflow.settings.runs import AnyRun
from ffnflow.settings.segmentation import FloodTrials, SegmentationSettings
from ffnflow.settings.stages import (
    CoordinateSettings,
    EvaluationSettings,
    PartitionSettings,
    ReportSettings,
)
from ffnflow.settings.volumes import Role, VolumeRow


def _rows(volumes: Any) -> Any:
    """`volumes` holds rows, or the path of a table of them."""
    if not isinstance(volumes, str):
        return volumes
    import pandas as pd  # takes half a second, which configs without a table are spared

    path = Path(volumes).expanduser()
    separator = "," if path.suffix.lower() == ".csv" else "\t"
    try:
        table = pd.read_csv(path, sep=separator, dtype=str, na_filter=False, index_col=None)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read the table {path} as UTF-8 CSV or TSV: {error}") from None
    if not isinstance(table.index, pd.RangeIndex):  # where pandas puts surplus cells
        raise ValueError(f"{path} has more cells than headings; quote cells that hold commas")
    rows = [
        {str(key).strip().lower(): cell.strip() for key, cell in row.items() if cell.strip()}
        for row in table.to_dict("records")
    ]
    return [row for row in rows if row]


class Config(Settings):
    volumes: Annotated[list[VolumeRow], BeforeValidator(_rows)]
    """A list of volumes, or the path of a TSV or CSV table with their keys as columns."""
    runs: Annotated[dict[Name, AnyRun], Field(min_length=1)]
    """The networks to train and compare, by name."""
    partitions: PartitionSettings = PartitionSettings()
    coordinates: CoordinateSettings = CoordinateSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    segmentation: SegmentationSettings = SegmentationSettings()
    report: ReportSettings = ReportSettings()
    random_seed: NonNegativeInt = 0
    """Decides the coordinates, first weights, augmentation and evaluation patches."""
    allow_cpu: bool = False
    """Let a job that was given a GPU run when TensorFlow sees none."""

    @model_validator(mode="after")
    def _names_fit_together(self) -> Self:
        names = Counter(volume.name for volume in self.volumes)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"volumes: the name {repeated[0]!r} is used twice; give each its own")
        labelled = {volume.name for volume in self.volumes if volume.role != "predict"}
        for name, run in self.runs.items():
            for volume in set(run.sampling.volumes or ()) - labelled:
                advice = suggest(volume, labelled)
                raise ValueError(f"runs.{name}.sampling.volumes: no labelled {volume!r}. {advice}")
            training = [row.name for row in self.volumes_of(name) if row.role == "train"]
            for volume in set(getattr(run.sampling, "probabilities", ())) - set(training):
                advice = suggest(volume, training)
                raise ValueError(f"runs.{name}.sampling.probabilities: no {volume!r}. {advice}")
            roles = {row.role for row in self.volumes_of(name)}
            if run.steps and "train" not in roles:
                raise ValueError(
                    f"runs.{name}: of its volumes, none has `role: train`, so there is nothing to "
                    "learn from"
                )
            if run.task != "mask" and not (run.steps or roles - {"train"}):
                raise ValueError(f"runs.{name} only evaluates, so add a validation or test volume")
            dense = {row.role for row in self.volumes_of(name) if row.labels}
            if run.records.validation_steps and "validation" not in dense:
                raise ValueError(
                    f"runs.{name}.records.validation_steps needs a validation volume with labels"
                )
            if len(self.flooding(name).candidates) > 1 and "validation" not in roles:
                raise ValueError(f"runs.{name}: segmentation.candidates need a validation volume")
        users = [name for name in self.runs if self.segments(name)]
        if (traced := next((row for row in self.volumes if row.skeletons), None)) and not users:
            raise ValueError(
                f"volumes: {traced.name!r} has skeletons, but no run makes a segmentation to score "
                "with them. For an FFN, add `segmentation: {evaluate: true}`"
            )
        for key in ("ids", "exclusion_spheres"):
            for name in getattr(self.partitions, key).keys() - labelled:
                advice = suggest(name, labelled)
                raise ValueError(f"partitions.{key}: no labelled volume {name!r}. {advice}")
        return self

    def with_role(self, *roles: Role) -> list[VolumeRow]:
        """Sorted by name, so that the order of the rows changes no result."""
        return sorted((row for row in self.volumes if row.role in roles), key=lambda row: row.name)

    def flooding(self, name: str) -> FloodTrials:
        """An FFN run's `segmentation`, with only those keys set that the config gives."""
        if (run := self.runs[name]).task != "ffn":
            return FloodTrials()
        keys = set(FloodTrials.model_fields) - {"threshold"}  # that one is a mean affinity
        own = run.segmentation.model_dump(exclude_unset=True) if run.segmentation else {}
        return FloodTrials(**self.segmentation.model_dump(include=keys, exclude_unset=True) | own)

    def segments(self, name: str) -> bool:
        """Whether a run is scored on whole segmentations."""
        return self.runs[name].task == "affinity" or bool(self.flooding(name).trials)

    def volumes_of(self, name: str) -> list[VolumeRow]:
        """Those that a run trains and is scored on."""
        run, rows = self.runs[name], self.with_role("train", "validation", "test")
        if not self.segments(name):
            rows = [row for row in rows if row.labels]
        if run.sampling.volumes:
            return [row for row in rows if row.name in run.sampling.volumes]
        of_classes = run.task == "mask"
        others = [other for other in self.runs.values() if (other.task == "mask") != of_classes]
        claimed = {volume for other in others for volume in other.sampling.volumes or ()}
        if of_classes:  # it would wait for its own prediction
            claimed |= {row.name for row in self.chained_to(name)}
        return [row for row in rows if row.name not in claimed]

    def links(self, row: VolumeRow) -> dict[str, tuple[str, int | None]]:
        """For each key of the row that says `runs.<run>[<class>]`, the run and the class."""
        links = {}
        for key in ("membrane", "exclude"):
            match = re.fullmatch(r"runs\.(.+?)(?:\[(\d+)\])?", row.references.get(key, ""))
            if match and match[1] in self.runs:
                links[key] = match[1], int(match[2]) if match[2] else None
        return links

    def chained_to(self, name: str) -> list[VolumeRow]:
        """The volumes that name this run's prediction."""
        return [row for row in self.volumes if name in dict(self.links(row).values())]


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads a time limit such as 4:00:00 as the number 14400. Here it stays text."""


def _integer(loader: Any, node: Any) -> int | str:
    return node.value if ":" in node.value else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = yaml.load(file, _Loader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(data, dict):
        raise UserError(f"{path} should hold `key: value` lines, but holds {data!r:.60}.")
    return data


def parse_config(data: dict[str, Any], source: str = "config") -> Config:
    with explained(source):
        return Config.model_validate(data)
