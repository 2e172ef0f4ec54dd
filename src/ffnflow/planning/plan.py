"""Derives what the config leaves open, and lists the jobs of every rule."""

import hashlib
import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ffnflow import layout
from ffnflow.errors import UserError
from ffnflow.geometry import Vec3, half
from ffnflow.planning import memory
from ffnflow.planning.headers import Header, example_name, read_header, warnings_about
from ffnflow.settings import jobs
from ffnflow.settings.base import canonical_json
from ffnflow.settings.config import Config
from ffnflow.settings.ffn import FfnRun, default_fov
from ffnflow.settings.stages import CoordinateRules, PartitionRules
from ffnflow.settings.volumes import Role


@dataclass(frozen=True)
class PlannedJob:
    job: jobs.Job
    inputs: list[Path]
    ranks: int = 1
    data_bytes: int = 0  # an estimate of the memory that each rank needs for its input


def _text(size: Vec3) -> str:
    return "x".join(map(str, size))


class Plan:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._jobs: dict[str, dict[str, PlannedJob]] = defaultdict(dict)
        self._headers = [
            read_header(row) for row in config.with_role("train", "validation", "test")
        ]
        self.warnings = list(warnings_about(self._headers))
        for header in self._headers:
            self._plan_volume(header)
        manifests = {name: self._plan_run(name, run) for name, run in sorted(config.runs.items())}
        self._plan_report(manifests)

    def job(self, rule: str, label: str) -> PlannedJob:
        return self._jobs[rule][label]

    def job_for(self, rule: str, wildcards: Iterable[str]) -> PlannedJob:
        """A rule has one wildcard, which is its job's label, or else a single job."""
        return self.job(rule, *wildcards or self.labels(rule))

    def labels(self, rule: str) -> list[str]:
        return list(self._jobs[rule])

    def _add(
        self, job: jobs.Job, inputs: Iterable[Path], ranks: int = 1, data_bytes: int = 0
    ) -> None:
        self._jobs[job.rule][job.label] = PlannedJob(job, sorted(set(inputs)), ranks, data_bytes)

    def _with_role(self, *roles: Role) -> list[Header]:
        return [header for header in self._headers if header.row.role in roles]

    def _plan_volume(self, header: Header) -> None:
        for example in filter(None, map(example_name, header.files())):
            self._add(jobs.ExampleJob(label=example), [])
        job = jobs.StatisticsJob(label=header.row.name, volume=header.row.source())
        self._add(job, header.files(), data_bytes=memory.for_statistics(header))

    def _plan_partitions(self, header: Header, radius: Vec3) -> Path:
        name, settings = header.row.name, self.config.partitions
        # With the labels placed here, neither voxel size nor grey values matter to the job.
        source = header.row.source("voxel_size", "mean", "stddev")
        job = jobs.PartitionJob(
            label=f"{name}_radius-{_text(radius)}",
            volume=source.model_copy(update={"offset": header.offset}),
            radius=radius,
            rules=PartitionRules(**settings.model_dump(include=set(PartitionRules.model_fields))),
            ids=settings.ids.get(name),
            spheres=settings.exclusion_spheres.get(name, ()),
        )
        self._add(
            job, header.files("labels", "exclude"), data_bytes=memory.for_partitions(header, radius)
        )
        return layout.partitions(job.label)

    def _resolve(self, name: str, run: FfnRun) -> FfnRun:
        training = self._with_role("train")
        fovs = {run.model.fov or default_fov(header.voxel_size) for header in training}
        if len(fovs) > 1:
            raise UserError(
                f"runs.{name}.model.fov: the training volumes' voxel sizes suggest different "
                f"values ({', '.join(str(list(fov)) for fov in sorted(fovs))}). Choose one."
            )
        run = run.with_fov(fovs.pop())
        geometry = run.geometry
        if any(map(operator.gt, geometry.deltas, half(geometry.output_fov))):
            raise UserError(
                f"runs.{name}.model.deltas: found {list(geometry.deltas)}, but a move has to end "
                f"inside the network's output. Use at most {list(half(geometry.output_fov))}."
            )
        for header in training:
            kinds = geometry.axis_kinds(header.voxel_size)
            if len({kinds[axis] for axis in run.augment.permute or ()}) > 1:
                axes = ", ".join("zyx"[axis] for axis in run.augment.permute or ())
                raise UserError(
                    f"runs.{name}.augment.permute: the axes {axes} differ in fov "
                    f"{list(geometry.fov)}, deltas {list(geometry.deltas)} or the voxel size of "
                    f"{header.row.name!r}. Leave the key out to swap just the axes that are alike."
                )
        return run

    def _plan_coordinates(self, name: str, run: FfnRun, radius: Vec3) -> tuple[Path, Vec3]:
        """Runs that would draw the same centres get the same label, and so share the job."""
        own = run.coordinates.model_dump(exclude_unset=True) if run.coordinates else {}
        given = self.config.coordinates.model_dump(exclude={"ranks"}) | own
        needed = run.geometry.margin
        margin = given["margin"] or needed
        if any(map(operator.lt, margin, needed)):
            raise UserError(
                f"coordinates.margin: found {list(margin)}, but run {name!r} reads {list(needed)} "
                "voxels around each centre. Give at least that, or leave the key out."
            )
        label = f"radius-{_text(radius)}_margin-{_text(margin)}"
        if own:
            label += "_" + hashlib.sha256(canonical_json(own).encode()).hexdigest()[:8]
        training = self._with_role("train")
        job = jobs.CoordinateJob(
            label=label,
            partitions={one.row.name: self._plan_partitions(one, radius) for one in training},
            rules=CoordinateRules(**given | {"margin": margin}),
            seed=self.config.random_seed,
        )
        ranks, classes = self.config.coordinates.ranks, len(self.config.partitions.thresholds) + 2
        data_bytes = memory.for_coordinates(training, classes, job.rules.max_per_class, ranks)
        self._add(job, job.partitions.values(), ranks, data_bytes)
        return layout.manifest(label), margin

    def _plan_run(self, name: str, run: FfnRun) -> Path:
        config, files = self.config, layout.RunFiles(name)
        run = self._resolve(name, run)
        geometry = run.geometry
        radius = config.partitions.radius or geometry.radius
        manifest, margin = self._plan_coordinates(name, run, radius)
        training, held_out = self._with_role("train"), self._with_role("validation", "test")
        for header in self._headers:
            room = margin if header.row.role == "train" else geometry.margin
            header.check_room(radius, room, name, geometry.fov)

        partitions: dict[str, dict[str, Path]] = defaultdict(dict)
        for header in held_out:
            partitions[header.row.role][header.row.name] = self._plan_partitions(header, radius)
        choose = jobs.HeldOutJob(
            label=name,
            partitions=partitions,
            margin=geometry.margin,
            patches=config.evaluation.patches,
            seed=config.random_seed,
        )
        self._add(choose, [path for paths in partitions.values() for path in paths.values()])

        train = jobs.TrainJob(
            label=name,
            run=run.model_copy(update={"coordinates": None}),  # the manifest stands for these
            volumes=[header.row.name for header in training],
            manifest=manifest,
            seed=config.random_seed,
        )
        inputs = [manifest, *map(layout.statistics, train.volumes)]
        self._add(train, inputs, run.workers, memory.for_examples(training))

        settings = config.evaluation.model_dump(exclude={"patches"})
        statistics = [layout.statistics(header.row.name) for header in held_out]
        inputs = [files.training, files.held_out, *statistics]
        evaluate = jobs.EvaluateJob(label=name, **settings)
        self._add(evaluate, inputs, data_bytes=memory.for_examples(held_out))
        return manifest

    def _plan_report(self, manifests: dict[str, Path]) -> None:
        config = self.config
        job = jobs.ReportJob(
            label="report",
            settings=config.report,
            manifests=manifests,
            roles={header.row.name: header.row.role for header in self._headers},
            sections=config.changed(
                {
                    "volumes": True,
                    "runs": True,
                    "report": True,
                    "allow_cpu": True,
                    "coordinates": {"ranks"},
                }
            ),
            labels={
                rule: self.labels(rule)
                for rule in (jobs.PartitionJob.rule, jobs.CoordinateJob.rule)
            },
        )
        inputs = [*manifests.values(), *map(layout.statistics, job.roles)]
        for files in map(layout.RunFiles, manifests):
            inputs += [files.training, files.curve, files.evaluation, files.pictures]
        self._add(job, inputs)
