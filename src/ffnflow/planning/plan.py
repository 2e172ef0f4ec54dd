"""Derives what the config leaves open, and lists the jobs of every rule."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ffnflow import layout
from ffnflow.errors import UserError, noting
from ffnflow.planning import applying, centres, chaining, memory, room
from ffnflow.planning.planned import PlannedJob
from ffnflow.planning.runs import UnreadVolume, resolve_run
from ffnflow.settings import jobs
from ffnflow.settings.affinity import AffinityRun
from ffnflow.settings.config import Config
from ffnflow.settings.ffn import FfnRun
from ffnflow.settings.mask import MaskRun
from ffnflow.settings.runs import Run
from ffnflow.settings.segmentation import PredictionSettings, TileSettings
from ffnflow.settings.volumes import Role
from ffnflow.volumes.headers import Header, example_name, input_file, read_header, warnings_about
from ffnflow.volumes.skeletons import skeleton_files


class Plan:
    """Raises one error that lists every problem, unless it is asked to keep them."""

    def __init__(self, config: Config, keep_problems: bool = False) -> None:
        self.config, self.problems = config, list[str]()
        self.headers: dict[str, Header] = {}
        self.runs: dict[str, Run] = {}  # with what is derived
        self._jobs: dict[str, dict[str, PlannedJob]] = defaultdict(dict)
        chaining.check_order(config)
        masks = {name: run for name, run in config.runs.items() if isinstance(run, MaskRun)}
        for row in config.with_role("train", "validation", "test", "predict"):
            with noting(self.problems):
                linked = chaining.with_prediction_paths(row, config, masks)
                self.headers[row.name] = read_header(linked, config.links(row))
                self._plan_volume(self.headers[row.name])
        self._labelled = [one for one in self.headers.values() if one.row.role != "predict"]
        self.warnings = [*warnings_about(self._labelled), *chaining.warnings_about_sharing(config)]
        arrays = (array for header in self.headers.values() for array in header.arrays.values())
        self.warnings += sorted({note for array in arrays for note in array.notes})
        if (new := config.with_role("predict")) and not any(map(config.applied_to, config.runs)):
            names = ", ".join(row.name for row in new)
            self.warnings.append(f"No run is applied to {names}. Name some in segmentation.runs.")
        manifests = {}
        for name in sorted(config.runs):
            with noting(self.problems), suppress(UnreadVolume):
                manifests[name] = self._plan_run(name)
        if self.problems and not keep_problems:
            raise UserError("\n  ".join(self.problems))
        self._plan_report(manifests)

    def job(self, rule: str, label: str) -> PlannedJob:
        return self._jobs[rule][label]

    def job_for(self, rule: str, wildcards: Iterable[str]) -> PlannedJob:
        """A rule has one wildcard, which is its job's label, or else a single job."""
        return self.job(rule, *wildcards or self.labels(rule))

    def all_jobs(self) -> list[PlannedJob]:
        return [planned for of_rule in self._jobs.values() for planned in of_rule.values()]

    def labels(self, rule: str) -> list[str]:
        return list(self._jobs[rule])

    def _add(self, job: jobs.Job, inputs: Iterable[Path], **needs: Any) -> None:
        self._jobs[job.rule][job.label] = PlannedJob(job, sorted(set(inputs)), **needs)

    def _volumes(self, run: str, *roles: Role) -> list[Header]:
        return [self.headers[row.name] for row in self.config.volumes_of(run) if row.role in roles]

    def _plan_volume(self, header: Header) -> None:
        for example in filter(None, map(example_name, header.row.references.values())):
            self._add(jobs.ExampleJob(label=example), [])
        if header.staged:
            fields: dict[str, Any] = {
                "references": header.staged,
                "box": header.row.box,
                "image_shape": header.image_shape,
            }
            staging = jobs.StagingJob(label=header.row.name, **fields)
            self._add(
                staging,
                map(input_file, header.staged.values()),
                data_bytes=memory.for_staging(header),
            )
        if header.row.role != "predict":
            job = jobs.StatisticsJob(label=header.row.name, volume=header.row.source())
            self._add(job, header.files(), data_bytes=memory.for_statistics(header))

    def _plan_partitions(self, header: Header, run: FfnRun | MaskRun) -> Path:
        job = centres.partition_job(header, run, self.config)
        data_bytes = memory.for_partitions(header, job.radius)
        self._add(job, header.files("labels", "exclude"), data_bytes=data_bytes)
        return layout.partitions(job.label)

    def _plan_coordinates(self, name: str, run: FfnRun | MaskRun) -> Path:
        training, ranks = self._volumes(name, "train"), self.config.coordinates.ranks
        partitions = {one.row.name: self._plan_partitions(one, run) for one in training}
        job = centres.coordinate_job(name, run, training, partitions, self.config)
        classes = (
            run.model.classes if run.task == "mask" else len(self.config.partitions.thresholds) + 2
        )
        cap = job.sparse.samples * len(training) if job.sparse else job.rules.max_per_class
        data_bytes = memory.for_coordinates(training, classes, cap, ranks)
        self._add(job, partitions.values(), ranks=ranks, data_bytes=data_bytes)
        return layout.manifest(job.label)

    def _plan_run(self, name: str) -> Path | None:
        """Returns the manifest of the run's coordinates, if it has any."""
        resolved = resolve_run(name, self.config, self.headers)
        source = resolved.run.init_from or ""
        if source in self.config.runs and self.config.flooding(source).candidates:
            self.warnings.append(
                f"Run {name!r} takes the `segmentation` of {source!r}, but not the candidate that "
                "wins there. Give it candidates of its own."
            )
        if resolved.changes_equalising:
            self.warnings.append(f"Of {name!r} and {source!r}, only one learns with [equalise].")
        # Other jobs stand for these, so that a change to them reruns only what it affects.
        only_predicting = set(PredictionSettings.model_fields) - set(TileSettings.model_fields)
        elsewhere = {"coordinates": True, "segmentation": only_predicting, "sampling": {"volumes"}}
        run = type(resolved.run).model_validate(resolved.run.changed(elsewhere))
        self._plan_evaluation(name, run, resolved.initial_model)
        self._plan_applying(name, resolved.run)
        self.runs[name] = resolved.run
        if resolved.initial_model and not run.steps:
            adopt = jobs.AdoptJob(label=name, run=run, model=resolved.initial_model)
            self._add(adopt, resolved.initial_files)
            return None
        manifest, training = None, self._volumes(name, "train")
        if resolved.run.task == "affinity":
            for header in training:
                room.check_room(name, resolved.run, header)
        else:
            manifest = self._plan_coordinates(name, resolved.run)
        train = jobs.TrainJob(
            label=name,
            run=run,
            volumes=[header.row.name for header in training],
            manifest=manifest,
            initial_model=resolved.initial_model,
            seed=self.config.random_seed,
        )
        inputs = [*map(layout.statistics, train.volumes), *resolved.initial_files]
        inputs += filter(None, [manifest])
        servers = run.backend.server_ranks
        data_bytes = memory.for_examples(training) + memory.for_training(run)
        needs = {"data_bytes": data_bytes, "chief_bytes": memory.for_checkpoint(run)}
        self._add(train, inputs, ranks=run.workers + servers, servers=servers, **needs)
        if servers:
            self.warnings.append(
                f"Run {name!r} is asynchronous: its weights depend on timing, so no two "
                "trainings give the same result."
            )
        if (run.workers - 1) * run.backend.start_delay >= run.steps:
            self.warnings.append(
                f"Run {name!r} ends before its last worker starts. Lower backend.start_delay."
            )
        return manifest

    def _plan_evaluation(self, name: str, run: Run, initial_model: Path | None) -> None:
        files, held_out = layout.RunFiles(name), self._volumes(name, "validation", "test")
        labelled = [header for header in held_out if header.row.labels]
        inputs, fields = (
            self._patches(name, run, labelled)
            if run.task == "ffn"
            else self._tiles(name, run, labelled)
        )
        settings, seed = self.config.evaluation, self.config.random_seed
        # Validation during training reads the statistics too, and training waits for this job.
        statistics = [layout.statistics(header.row.name) for header in held_out]
        choose = jobs.HeldOutJob(label=name, patches=settings.patches, seed=seed, **fields)
        self._add(choose, inputs, waits_for=statistics)
        inputs = [files.training, files.held_out, *statistics]
        fields = settings.model_dump(exclude={"patches", "choose_by"})
        if self.config.segments(name):
            rows = [header.row for header in held_out]
            skeletons = {row.name: row.skeletons for row in rows if row.skeletons}
            inputs += [file for one in skeletons.values() for file in skeleton_files(one)]
            fields |= {
                "segmented": {
                    role: [row.name for row in rows if row.role == role]
                    for role in sorted({row.role for row in rows})
                },
                "skeletons": skeletons,
                "choose_by": settings.choose_by,
                "initial_model": initial_model,
            }
        evaluate = jobs.EvaluateJob(label=name, run=run, **fields)
        self._add(evaluate, inputs, data_bytes=memory.for_evaluation(run, held_out))

    def _patches(
        self, name: str, run: FfnRun, held_out: Sequence[Header]
    ) -> tuple[list[Path], dict[str, Any]]:
        """The inputs of the job that chooses the held-out centres, and its fields."""
        geometry, border = run.geometry, centres.border(run, self.config)
        partitions: dict[str, dict[str, Path]] = defaultdict(dict)
        for header in held_out:
            header.check_room(border, geometry.margin, name, geometry.fov)
            partitions[header.row.role][header.row.name] = self._plan_partitions(header, run)
        inputs = [path for paths in partitions.values() for path in paths.values()]
        return inputs, {"partitions": partitions, "margin": geometry.margin}

    def _tiles(
        self, name: str, run: MaskRun | AffinityRun, held_out: Sequence[Header]
    ) -> tuple[list[Path], dict[str, Any]]:
        """Likewise. A mask run waits for partitions, because making them checks the classes."""
        inputs, volumes = [], defaultdict(list)
        for header in held_out:
            volumes[header.row.role].append(header.truth())
            inputs += header.files("labels", "exclude")
            inputs += [self._plan_partitions(header, run)] if run.task == "mask" else []
        if run.task == "affinity":
            return inputs, {"volumes": volumes, "tile": run.model.label_size, "needs_objects": True}
        tile = run.model.scoring_window(run.segmentation).output
        if held_out and (voxels := self.config.evaluation.patches * math.prod(tile)) < 10_000:
            self.warnings.append(
                f"Run {name!r} is scored on at most {voxels} voxels. Raise evaluation.patches."
            )
        return inputs, {"volumes": volumes, "tile": tile}

    def _plan_applying(self, name: str, run: Run) -> None:
        if run.task == "mask":
            planned = list(applying.predictions(name, run, self.config, self.headers))
        else:
            headers = [self.headers[row.name] for row in self.config.applied_to(name)]
            planned = [
                job for one in headers for job in applying.segmentation(name, run, self.config, one)
            ]
        for one in planned:
            self._jobs[one.job.rule][one.job.label] = one

    def _plan_report(self, manifests: dict[str, Path | None]) -> None:
        config = self.config
        job = jobs.ReportJob(
            label="report",
            settings=config.report,
            manifests=manifests,
            roles={header.row.name: header.row.role for header in self._labelled},
            skeletons={row.name: row.skeletons for row in config.volumes if row.skeletons},
            volumes={run: [row.name for row in config.volumes_of(run)] for run in manifests},
            sections=config.changed(
                {
                    "volumes": True,
                    "runs": True,
                    "report": True,
                    "segmentation": True,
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
