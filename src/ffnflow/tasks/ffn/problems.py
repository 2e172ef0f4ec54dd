"""Settings of an FFN run that cannot work together. Each problem starts with its key."""

import importlib.util
import operator
from collections.abc import Iterator

from ffnflow.geometry import half
from ffnflow.settings.ffn import FfnRun, flood_problems
from ffnflow.settings.networks import TracerNetwork

_SMALLEST_OUTPUT = {"ssim": 11, "ms_ssim": 13}  # their filters have to fit


def ffn_problems(run: FfnRun) -> Iterator[str]:
    yield from _geometry_problems(run)
    for settings in run.trials or filter(None, [run.segmentation]):
        yield from flood_problems(settings, run.thresholds, run.model)
    model, loss, output = run.model, run.loss.name, run.geometry.output_fov
    if isinstance(model, TracerNetwork):
        if run.geometry.fov[0] != 1:
            yield f"model.fov: the tracer is 2-D; use {[1, *run.geometry.fov[1:]]}."
        if (model.attention_block or 0) >= model.depth:
            yield f"model.attention_block: {model.attention_block} is not below model.depth."
    least = _SMALLEST_OUTPUT.get(loss, 1)
    if min(output[1:]) < least:
        yield f"loss.name: {loss} needs an output of {least} or more in y and x, not {output}."
    if run.backend.xla and not run.loss.can_be_compiled:
        yield f"backend.xla: found true, but XLA cannot compile the loss {loss}. Use false."
    if loss == "ot" and output[0] > 1:
        yield f"loss.name: ot is for 2-D networks such as the tracer, not for {list(output)}."
    if loss == "ot" and not importlib.util.find_spec("ot"):
        yield "loss.name: ot needs POT. Install ffnflow's extra `ot`."


def _geometry_problems(run: FfnRun) -> Iterator[str]:
    geometry = run.geometry
    canvas, output = geometry.canvas_fov, geometry.output_fov
    for key, size, limit, what in (
        ("canvas_fov", canvas, geometry.fov, "the canvas lies inside the FOV"),
        ("output_fov", output, canvas, "the output lies inside the canvas"),
        ("deltas", geometry.deltas, half(output), "a move ends inside the output"),
    ):
        if any(map(operator.gt, size, limit)):
            yield f"model.{key}: found {list(size)}, but {what}. Use at most {list(limit)}."
