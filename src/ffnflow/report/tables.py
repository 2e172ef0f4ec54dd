"""The result tables. Each is written as CSV, and most appear in the report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
import yaml

from ffnflow import layout
from ffnflow.artifacts.outcomes import Outcome
from ffnflow.metrics.classes import is_cell
from ffnflow.report.results import RunResult

# The tables, with the headings that each has even if it is empty.
_HEADINGS = {
    "runs": [],
    "scores": ["run", "role"],
    "volumes": ["run", "volume"],
    "checkpoints": ["run", "step"],
    "patches": ["run", "volume"],
    "curves": ["run", "step"],
    "validation_curves": ["run", "step"],
    "classes": [],
    "thresholds": ["run", "threshold"],
    "candidates": ["run", "settings"],
    "object_sizes": ["run", "least_voxels"],
    "mistakes": ["run", "kind"],
    "class_scores": ["run", "class"],
    "confusion": ["run", "truth"],
}
_TABLE_OF_LIST = {"curve": "thresholds", "sizes": "object_sizes"}

_Rows = Iterator[tuple[str, dict[Any, Any]]]  # each with the name of its table


def _figures(result: Mapping[str, Any]) -> dict[str, float]:
    counts = {key: count for key, count in result["counts"].items() if not is_cell(key)}
    figures = {**result["scores"], **counts}
    if "coverage" in figures:
        figures["unsegmented"] = 1 - figures["coverage"]
    if "inference_seconds" in figures:
        seconds, voxels = figures["inference_seconds"], figures["inference_voxels"]
        figures["seconds_per_megavoxel"] = 1e6 * seconds / voxels
    return figures


def _position(place: Mapping[str, Any]) -> dict[str, Any]:
    return {"volume": place["volume"], **dict(zip("zyx", place["center"], strict=True))}


def _as_text(settings: Mapping[str, Any]) -> str:
    """Settings as they would be typed in a config."""
    return yaml.safe_dump(settings, default_flow_style=True, width=math.inf).strip()


def _table(rows: Sequence[Mapping[str, Any]], headings: list[str]) -> pd.DataFrame:
    """A table of objects, in which counts stay whole beside gaps."""
    return pd.DataFrame(rows, columns=None if rows else headings, dtype=object)


def result_tables(runs: Sequence[RunResult]) -> dict[str, pd.DataFrame]:
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in _HEADINGS}
    for run in runs:
        for name, row in _training_rows(run):
            rows[name].append({"run": run.name, **row})
        for role, result in run.roles.items():
            for name, row in _held_out_rows(result | run.task.tables(result)):
                rows[name].append({"run": run.name, "role": role, **row})
    return {name: _table(rows[name], headings) for name, headings in _HEADINGS.items()}


def _training_rows(run: RunResult) -> _Rows:
    training = run.training
    overview = {
        "task": training.run.task,
        "network": training.run.model.network,
        "parameters": training.parameters,
        "steps": training.steps,
        "model_step": run.step,
        "fovs": training.fovs,
        "workers": training.run.workers,
        "backend": training.backend,
        "device": training.device,
        "seconds": training.seconds,
    }
    yield "runs", overview
    for name, curve in (("curves", run.curve), ("validation_curves", run.validation_curve)):
        yield from ((name, row) for row in curve.to_dict("records"))
    if run.manifest:
        for c, voxels in run.manifest.available.items():
            yield "classes", {"class": int(c), "voxels": voxels, "records": run.manifest.drawn[c]}
    for tried in run.sweep:
        yield "checkpoints", {"step": tried["step"], **_figures(tried)}
        if len(tried.get("trials", ())) > 1:
            for trial in tried["trials"]:
                row = {"step": tried["step"], "settings": _as_text(trial["settings"])}
                yield "candidates", row | _figures(trial | {"counts": {}})


def _held_out_rows(result: Mapping[str, Any]) -> _Rows:
    yield "scores", _figures(result)
    for volume, of_volume in result["volumes"].items():
        yield "volumes", {"volume": volume, **_figures(of_volume)}
    for patch in (*result.get("patches", ()), *result.get("slices", ())):
        yield "patches", _position(patch) | _figures(patch)
    for one in result.get("mistakes", ()):
        ids = {key: " ".join(map(str, one[key])) for key in ("objects", "segments")}
        yield "mistakes", {"kind": one["kind"], "bits": one["bits"], **_position(one), **ids}
    for key in ("curve", "sizes", "class_scores", "confusion"):
        yield from ((_TABLE_OF_LIST.get(key, key), row) for row in result.get(key, ()))


def stage_table(labels: Mapping[str, Sequence[str]], runs: Sequence[RunResult]) -> pd.DataFrame:
    """Time and memory, as each job measured them over all its ranks."""
    trained_for = {run.name: run.training.seconds for run in runs}
    rows = []
    for rule, label in [(name, label) for name in labels for label in labels[name]]:
        outcome = Outcome.if_written(layout.outcome(rule, label))
        if outcome and outcome.status == "done":
            # A training may have taken many jobs, of which this record is the last.
            in_all = trained_for[label] if rule == "train_model" else 0
            row = {"rule": rule, "job": label, **outcome.model_dump(exclude={"status", "message"})}
            if in_all > outcome.seconds:
                row |= {"seconds": in_all, "cpu_seconds": None}
            rows.append(row)
    return _table(rows, ["rule", "job"])


def as_csv(table: pd.DataFrame) -> str:
    """The table as CSV, with a quote before any cell that a spreadsheet would run as a formula."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    text = table.select_dtypes(["object", "string"]).columns
    return table.assign(**{name: table[name].map(as_text) for name in text}).to_csv(index=False)
