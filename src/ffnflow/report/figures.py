"""The report's pictures, as data URIs, so that the page is one file."""

import base64
import io
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from ffnflow.report.results import RunResult


def _uri(png: io.BytesIO) -> str:
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def _render(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        axes.set_axisbelow(True)
    figure.savefig(png := io.BytesIO(), format="png", dpi=160)
    return _uri(png)


def panel(pixels: np.ndarray) -> str:
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    return _uri(png)


_CURVES = {
    "ffn": {"patch_loss": "Patch loss", "f1": "F1 (p ≥ 0.9)", "f1_at_half": "F1 (p ≥ 0.5)"},
    "mask": {"loss": "Loss", "mean_dice": "Mean Dice", "accuracy": "Accuracy"},
    "affinity": {"loss": "Loss", "f1": "Boundary F1", "voi": "VOI (bits)"},
}


def learning_curves(runs: Sequence[RunResult]) -> str:
    """For runs of one task."""
    figure = Figure((10.5, 3.3), layout="constrained")
    for axes, (key, title) in zip(
        figure.subplots(1, 3), _CURVES[runs[0].task].items(), strict=True
    ):
        lines = [_draw_run(axes, run, key, f"C{i % 10}") for i, run in enumerate(runs)]
        axes.set(title=title, xlabel="step", xlim=(0, max(axes.get_xlim()[1], 1)))
        axes.set_ylim(0, None if key.endswith(("loss", "voi")) else 1)
        axes.locator_params("x", nbins=5)
    names = [run.name for run in runs]
    figure.legend(lines, names, loc="outside upper center", ncols=6, frameon=False)
    return _render(figure)


def _draw_run(axes: Axes, run: RunResult, key: str, colour: str) -> Line2D:
    curve = run.curve[run.curve.patches > 0] if key in run.curve else run.curve[:0]
    [line] = axes.plot(
        curve.step, curve.get(key, []), ".-", color=colour, linewidth=1, markersize=2
    )
    if key in (during := run.validation_curve):
        axes.plot(during.step, during[key], "--", color=colour, linewidth=1)
    if tried := {row["step"]: row["scores"][key] for row in run.sweep if key in row["scores"]}:
        axes.plot(*zip(*tried.items(), strict=True), "o", color=colour, mfc="white", clip_on=False)
        if key.startswith(run.headline[1]):
            axes.axhline(run.sweep[0]["scores"][run.headline[2]], color=colour, linestyle=":")
    return line


def threshold_curves(run: RunResult) -> str:
    """For an affinity run."""
    figure = Figure((10.5, 3.3), layout="constrained")
    keys = {"voi": "VOI", "voi_split": "VOI split", "voi_merge": "VOI merge"}
    of_voi, of_rand = figure.subplots(1, 2)
    for (role, result), style in zip(run.roles.items(), ("-", "--"), strict=False):
        curve = pd.DataFrame(result["curve"])
        for number, (key, name) in enumerate(keys.items()):
            of_voi.plot(curve.threshold, curve[key], f"C{number}{style}", label=f"{name}, {role}")
        of_rand.plot(curve.threshold, curve.adapted_rand_error, f"C0{style}")
    for axes, title in ((of_voi, "VOI (bits)"), (of_rand, "Adapted Rand error")):
        axes.axvline(result["scores"]["threshold"], color="grey", linestyle=":")
        axes.set(title=title, xlabel="threshold", xlim=(0, 1), ylim=(0, None))
    figure.legend(loc="outside right upper", frameon=False)
    return _render(figure)


def class_balance(run: RunResult) -> str:
    assert run.manifest and run.training.run.task != "affinity"
    available, drawn = run.manifest.available, run.manifest.drawn
    meaning = {"sparse": "far from the mask (0) and near it (1)", "balanced": "class"}
    xlabel = meaning.get(run.training.run.sampling.policy, "class (thin processes → thick ones)")
    figure = Figure((10.5, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.bar(list(available), list(available.values()), label="voxels available")
    axes.plot(list(drawn), list(drawn.values()), "o", color="C1", label="centres drawn")
    axes.set(yscale="log", xlabel=xlabel)
    figure.legend(loc="outside right upper", frameon=False)
    return _render(figure)
