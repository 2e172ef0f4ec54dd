"""Fills the HTML template."""

import importlib.metadata
import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import jinja2
import pandas as pd
import yaml

from ffnflow.metrics.overlays import colour
from ffnflow.report import figures
from ffnflow.report.results import RunResult
from ffnflow.report.verdict import judge
from ffnflow.settings.stages import ReportSettings

_PACKAGES = ("ffnflow", "snakemake", "tensorflow", "keras", "horovod", "mpi4py", "mpich", "numpy")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _cell(value: Any, column: str) -> str:
    if isinstance(value, str):
        return value
    if pd.isna(value):
        return "–"
    if column.endswith("seconds"):
        return f"{value:.1f} s" if value < 100 else str(timedelta(seconds=round(value)))
    return f"{value:.3f}" if isinstance(value, float) and column != "peak_mb" else f"{value:,.0f}"


def _galleries(run: RunResult, count: int) -> list[dict[str, Any]]:
    """The best and worst patches of the first held-out role."""
    if (role := run.main_role) is None or not count:
        return []
    patches = run.roles[role]["patches"]
    places = range(len(patches))
    return [
        {
            "title": f"{title} on {role}",
            "patches": [
                {**patches[i], "panels": list(map(figures.panel, run.pictures[f"{role}/{i}"]))}
                for i in chosen
            ],
        }
        for title, chosen in (("best", places[:count]), ("worst", places[::-1][:count]))
    ]


def render(
    settings: ReportSettings,
    runs: Sequence[RunResult],
    tables: Mapping[str, pd.DataFrame],
    config: Mapping[str, Any],
) -> str:
    sharing: dict[str, list[RunResult]] = {}
    for run in runs:
        if run.manifest:
            sharing.setdefault(run.manifest.digest, []).append(run)
    by_task: dict[str, list[RunResult]] = {}
    for run in runs:
        by_task.setdefault(run.task, []).append(run)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ffnflow.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["cell"] = _cell
    return environment.get_template("report.html.jinja").render(
        title=settings.title,
        runs=runs,
        verdicts={run.name: judge(run) for run in runs},
        tables={name: table.to_dict("records") for name, table in tables.items()},
        by_task=by_task,
        curves=[figures.learning_curves(group) for group in by_task.values()],
        thresholds={
            run.name: figures.threshold_curves(run)
            for run in by_task.get("affinity", [])
            if run.roles
        },
        colour=lambda c: "rgb({} {} {})".format(*colour(c)) if c else "transparent",
        galleries={run.name: _galleries(run, settings.patches) for run in runs},
        balances=[(group, figures.class_balance(group[0])) for group in sharing.values()],
        config=yaml.safe_dump(
            config, sort_keys=False, default_flow_style=None, allow_unicode=True, width=110
        ),
        versions=versions(),
    )
