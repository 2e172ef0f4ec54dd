"""The report, summary.json and the CSV tables."""

import logging
from collections.abc import Sequence
from typing import Any, cast

from ffnflow import layout
from ffnflow.artifacts.atomic import write_text
from ffnflow.artifacts.documents import write_json
from ffnflow.artifacts.statistics import VolumeStatistics
from ffnflow.report.page import render, versions
from ffnflow.report.results import RunResult
from ffnflow.report.tables import as_csv, result_tables, stage_table
from ffnflow.report.verdict import judge
from ffnflow.runtime.machine import Machine
from ffnflow.settings import jobs
from ffnflow.settings.config import Config

log = logging.getLogger(__name__)


def write_report(job: jobs.ReportJob, machine: Machine) -> None:
    runs = [RunResult.read(name, manifest) for name, manifest in job.manifests.items()]
    labels = {
        jobs.StatisticsJob.rule: list(job.roles),
        **{rule: job.labels[rule] for rule in (jobs.PartitionJob.rule, jobs.CoordinateJob.rule)},
        **{rule: list(job.manifests) for rule in (jobs.TrainJob.rule, jobs.EvaluateJob.rule)},
    }
    tables = {**result_tables(runs), "stages": stage_table(labels, runs)}
    for name, table in tables.items():
        write_text(layout.TABLES / f"{name}.csv", as_csv(table))
    summary = {"runs": {run.name: _summary(run) for run in runs}, "versions": versions()}
    write_json(layout.SUMMARY, "summary", summary)
    write_text(layout.REPORT, render(job.settings, runs, tables, _resolved_config(job, runs)))
    for run in runs:
        verdict = judge(run)
        log.info(f"{run.name}: {verdict.headline}. {verdict.details[0]}")
    log.info(f"The report is {layout.REPORT.absolute()}")


def _summary(run: RunResult) -> dict[str, Any]:
    training = run.training
    return {
        "task": training.run.task,
        "steps": training.steps,
        "workers": training.run.workers,
        "backend": training.backend,
        "stopped_early": training.steps < training.run.steps,
        "model_step": run.step,
        "validation": {},
        "test": {},
        **{role: run.task.summary(result) for role, result in run.roles.items()},
    }


def _resolved_config(job: jobs.ReportJob, runs: Sequence[RunResult]) -> dict[str, Any]:
    """Put together from what the stages recorded, so that it shows what they really used."""
    volumes = []
    for name, role in job.roles.items():
        measured = VolumeStatistics.read(layout.statistics(name))
        derived = measured.channels[0].model_dump(include={"mean", "stddev"}) | {
            "voxel_size": measured.voxel_size
        }
        volumes.append({**measured.source.changed(), **derived, "role": role})
        volumes[-1]["skeletons"] = job.skeletons.get(name)
    settings: dict[str, dict[str, Any]] = {
        run.name: run.training.run.changed({"segmentation"})
        | {"coordinates": run.manifest and run.manifest.rules}
        for run in runs
    }
    for name, given in settings.items():
        given["sampling"] = given.get("sampling", {}) | {"volumes": job.volumes[name] or None}
    for run in runs:
        if run.segments:  # as chosen
            chosen = run.roles[str(run.main_role)]["settings"]
            was_asked_for = {"evaluate": True} if run.task.is_chosen_by_patches else {}
            settings[run.name]["segmentation"] = chosen | was_asked_for
    parts = {"volumes": volumes, "runs": settings, "report": job.settings, **job.sections}
    unused = {"allow_cpu": True, "segmentation": True, "coordinates": {"ranks"}}
    return Config.model_validate(parts).model_dump(mode="json", exclude=cast(Any, unused))
