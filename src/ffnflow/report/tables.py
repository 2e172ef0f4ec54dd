"""The result tables. Each is written as CSV, and most appear in the report."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
import yaml

from ffnflow import layout
from ffnflow.artifacts.outcomes import Outcome
from ffnflow.metrics.classes import is_cell
from ffnflow.report.results import RunResult


def _figures(result: Mapping[str, Any]) -> dict[str, float]:
    counts = {key: count for key, count in result["counts"].items() if not is_cell(key)}
    figures = {**result["scores"], **counts}
    if "coverage" in figures:
        figures["unsegmented"] = 1 - figures["coverage"]
    if "inference_seconds" in figures:
        figures["seconds_per_megavoxel"] = (
            1e6 * figures["inference_seconds"] / figures["inference_voxels"]
        )
    return figures


def _position(place: Mapping[str, Any]) -> dict[str, Any]:
    return {"volume": place["volume"], **dict(zip("zyx", place["center"], strict=True))}


def _as_text(settings: Mapping[str, Any]) -> str:
    """As it would be typed in a config."""
    return yaml.safe_dump(settings, default_flow_style=True, width=math.inf).strip()


def _table(rows: Iterable[Mapping[str, Any]], *first: str) -> pd.DataFrame:
    """`first` are the headings that even an empty table has. Counts stay whole beside gaps."""
    return pd.DataFrame(rows := list(rows), columns=None if rows else list(first), dtype=object)


def _rows(table: pd.DataFrame) -> list[dict[Any, Any]]:
    return table.to_dict("records")


def result_tables(runs: Sequence[RunResult]) -> dict[str, pd.DataFrame]:
    roles = [(run, role, result) for run in runs for role, result in run.roles.items()]

    def listed(key: str) -> Iterator[dict[str, Any]]:
        for run, role, result in roles:
            rows = (result | run.task.tables(result)).get(key, ())
            yield from ({"run": run.name, "role": role, **row} for row in rows)

    return {
        "runs": _table(
            {
                "run": run.name,
                "task": run.training.run.task,
                "network": run.training.run.model.network,
                "parameters": run.training.parameters,
                "steps": run.training.steps,
                "model_step": run.step,
                "fovs": run.training.fovs,
                "workers": run.training.run.workers,
                "backend": run.training.backend,
                "device": run.training.device,
                "seconds": run.training.seconds,
            }
            for run in runs
        ),
        "scores": _table(
            ({"run": run.name, "role": role, **_figures(result)} for run, role, result in roles),
            "run",
            "role",
        ),
        "volumes": _table(
            (
                {"run": run.name, "role": role, "volume": volume, **_figures(of_volume)}
                for run, role, result in roles
                for volume, of_volume in result["volumes"].items()
            ),
            "run",
            "volume",
        ),
        "checkpoints": _table(
            (
                {"run": run.name, "step": row["step"], **_figures(row)}
                for run in runs
                for row in run.sweep
            ),
            "run",
            "step",
        ),
        "patches": _table(
            (
                {"run": run.name, "role": role, **_position(patch), **_figures(patch)}
                for run, role, result in roles
                for patch in (*result.get("patches", ()), *result.get("slices", ()))
            ),
            "run",
            "volume",
        ),
        "curves": _table(
            ({"run": run.name, **row} for run in runs for row in _rows(run.curve)),
            "run",
            "step",
        ),
        "validation_curves": _table(
            ({"run": run.name, **row} for run in runs for row in _rows(run.validation_curve)),
            "run",
            "step",
        ),
        "classes": _table(
            {"run": run.name, "class": int(c), "voxels": voxels, "records": run.manifest.drawn[c]}
            for run in runs
            if run.manifest
            for c, voxels in run.manifest.available.items()
        ),
        "thresholds": _table(listed("curve"), "run", "threshold"),
        "candidates": _table(
            (
                {"run": run.name, "step": row["step"], "settings": _as_text(trial["settings"])}
                | _figures(trial | {"counts": {}})
                for run in runs
                for row in run.sweep
                for trial in row.get("trials", ())
                if len(row["trials"]) > 1
            ),
            "run",
            "settings",
        ),
        "object_sizes": _table(listed("sizes"), "run", "least_voxels"),
        "mistakes": _table(
            (
                {"run": run.name, "role": role, "kind": one["kind"], "bits": one["bits"]}
                | _position(one)
                | {key: " ".join(map(str, one[key])) for key in ("objects", "segments")}
                for run, role, result in roles
                for one in result.get("mistakes", ())
            ),
            "run",
            "kind",
        ),
        "class_scores": _table(listed("class_scores"), "run", "class"),
        "confusion": _table(listed("confusion"), "run", "truth"),
    }


def stage_table(labels: Mapping[str, Sequence[str]], runs: Sequence[RunResult]) -> pd.DataFrame:
    """Time and memory, as each job measured them over all its ranks."""
    trained_for = {run.name: run.training.seconds for run in runs}
    rows = []
    for rule, label in [(name, label) for name in labels for label in labels[name]]:
        outcome = Outcome.read(layout.outcome(rule, label))
        if outcome and outcome.status == "done":
            # A training may have taken many jobs, of which this record is the last.
            in_all = trained_for[label] if rule == "train_model" else 0
            rows.append(
                {
                    "rule": rule,
                    "job": label,
                    "ranks": outcome.ranks,
                    "seconds": max(outcome.seconds, in_all),
                    "cpu_seconds": outcome.cpu_seconds if outcome.seconds >= in_all else None,
                    "peak_mb": outcome.peak_mb,
                }
            )
    return _table(rows, "rule", "job")


def as_csv(table: pd.DataFrame) -> str:
    """A spreadsheet would run a cell that starts like a formula."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    text = table.select_dtypes(["object", "string"]).columns
    return table.assign(**{name: table[name].map(as_text) for name in text}).to_csv(index=False)
