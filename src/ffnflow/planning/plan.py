"""Derives what the config leaves open, and lists the jobs of every rule."""

import hashlib
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ffnflow import layout
from ffnflow.errors import UserError
from ffnflow.geometry import Vec3
from ffnflow.planning import memory
from ffnflow.planning.headers import Header, example_name, read_header, warnings_about
from ffnflow.planning.runs import resolve_run
from ffnflow.settings import jobs
from ffnflow.settings.base import canonical_json
from ffnflow.settings.config import Config
from ffnflow.settings.ffn import FfnRun
from ffnflow.settings.stages import CoordinateRules, PartitionRules
from ffnflow.settings.volumes import Role


@dataclass(frozen=True)
class PlannedJob:
    job: jobs.Job
    inputs: list[Path]
    waits_for: Sequence[Path] = ()  # inputs that must exist, but whose change reruns nothing
    ranks: int = 1
    servers: int = 0  # of those ranks; they need no GPU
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
        if unused := [row.name for row in config.with_role("predict")]:
            self.warnings.append(f"No stage reads `predict` volumes yet: {', '.join(unused)}.")
        for header in self._headers:
            self._plan_volume(header)
        manifests = {name: self._plan_run(name) for name in sorted(config.runs)}
        self._plan_report(manifests)

    def job(self, rule: str, label: str) -> PlannedJob:
        return self._jobs[rule][label]

    def job_for(self, rule: str, wildcards: Iterable[str]) -> PlannedJob:
        """A rule has one wildcard, which is its job's label, or else a single job."""
        return self.job(rule, *wildcards or self.labels(rule))

    def all_jobs(self) -> list[jobs.Job]:
        return [planned.job for of_rule in self._jobs.values() for planned in of_rule.values()]

    def labels(self, rule: str) -> list[str]:
        return list(self._jobs[rule])

    def _add(self, job: jobs.Job, inputs: Iterable[Path], **needs: Any) -> None:
        self._jobs[job.rule][job.label] = PlannedJob(job, sorted(set(inputs)), **needs)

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
        source = header.row.source("voxel_size", "mean", "stddev", "membrane")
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

    def _plan_coordinates(self, name: str, run: FfnRun, radius: Vec3) -> Path:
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
        for header in training:
            header.check_room(radius, margin, name, run.geometry.fov)
        job = jobs.CoordinateJob(
            label=label,
            partitions={one.row.name: self._plan_partitions(one, radius) for one in training},
            rules=CoordinateRules.model_validate(given | {"margin": margin}),
            seed=self.config.random_seed,
        )
        ranks, classes = self.config.coordinates.ranks, len(self.config.partitions.thresholds) + 2
        data_bytes = memory.for_coordinates(training, classes, job.rules.max_per_class, ranks)
        self._add(job, job.partitions.values(), ranks=ranks, data_bytes=data_bytes)
        return layout.manifest(label)

    def _plan_run(self, name: str) -> Path | None:
        """Returns the manifest of the run's coordinates, if it trains."""
        resolved = resolve_run(name, self.config.runs, self._headers)
        radius = self.config.partitions.radius or resolved.run.geometry.radius
        run = resolved.run.model_copy(update={"coordinates": None})  # the manifest stands for these
        self._plan_evaluation(name, run, radius)
        if resolved.initial_model and not run.steps:
            adopt = jobs.AdoptJob(label=name, run=run, model=resolved.initial_model)
            self._add(adopt, resolved.initial_files)
            return None
        manifest = self._plan_coordinates(name, resolved.run, radius)
        training = self._with_role("train")
        train = jobs.TrainJob(
            label=name,
            run=run,
            volumes=[header.row.name for header in training],
            manifest=manifest,
            initial_model=resolved.initial_model,
            seed=self.config.random_seed,
        )
        inputs = [manifest, *map(layout.statistics, train.volumes), *resolved.initial_files]
        servers = run.backend.server_ranks
        data_bytes = memory.for_examples(training)
        self._add(
            train, inputs, ranks=run.workers + servers, servers=servers, data_bytes=data_bytes
        )
        if servers:
            self.warnings.append(
                f"Run {name!r} is asynchronous: its weights depend on timing, so no two "
                "trainings give the same result."
            )
        return manifest

    def _plan_evaluation(self, name: str, run: FfnRun, radius: Vec3) -> None:
        config, files, geometry = self.config, layout.RunFiles(name), run.geometry
        held_out = self._with_role("validation", "test")
        partitions: dict[str, dict[str, Path]] = defaultdict(dict)
        for header in held_out:
            header.check_room(radius, geometry.margin, name, geometry.fov)
            partitions[header.row.role][header.row.name] = self._plan_partitions(header, radius)
        choose = jobs.HeldOutJob(
            label=name,
            partitions=partitions,
            margin=geometry.margin,
            patches=config.evaluation.patches,
            seed=config.random_seed,
        )
        # Validation during training reads the statistics too, and training waits for this job.
        statistics = [layout.statistics(header.row.name) for header in held_out]
        self._add(
            choose,
            [path for paths in partitions.values() for path in paths.values()],
            waits_for=statistics,
        )
        settings = config.evaluation.model_dump(exclude={"patches"})
        self._add(
            jobs.EvaluateJob(label=name, run=run, **settings),
            [files.training, files.held_out, *statistics],
            data_bytes=memory.for_examples(held_out),
        )

    def _plan_report(self, manifests: dict[str, Path | None]) -> None:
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
        inputs = [*filter(None, manifests.values()), *map(layout.statistics, job.roles)]
        for files in map(layout.RunFiles, manifests):
            inputs += [files.training, files.curve, files.evaluation, files.pictures]
        self._add(job, inputs)
