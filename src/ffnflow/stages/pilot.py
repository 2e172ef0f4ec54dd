"""Segments one block, to tell what the whole volume will cost."""

import math
import shutil
import time

import numpy as np

from ffnflow.geometry import Box, half, round_up, show, vec3
from ffnflow.settings.segmentation import BlockSettings
from ffnflow.stages.blockwise import Blockwise
from ffnflow.stages.fragment_blocks import run_watershed
from ffnflow.stages.runner import Machine
from ffnflow.stages.segment_blocks import even_tile, run_network
from ffnflow.stages.sharing import EVERYTHING
from ffnflow.stages.stitch_blocks import stitch

_SHORT_SECONDS = 60  # so short a trial is timed again, without compiling and filling caches


def run_all_steps(work: Blockwise, machine: Machine) -> list[float]:
    """Returns the seconds of each."""
    return [step(work, machine, EVERYTHING) for step in (run_network, run_watershed, stitch)]


def estimate(whole: Blockwise, machine: Machine) -> dict[str, float]:
    """The block is kept beside the output, to be looked at."""
    size, output = whole.blocks.size, whole.store.output
    corner = np.add(whole.box.start, half(vec3(np.subtract(whole.box.shape, size))))
    box = Box.of_shape(size).shift(vec3(corner))
    source = whole.volume.source.model_copy(update={"box": str(box)})
    settings = BlockSettings(block=size, batch_size=1)
    path = output.with_name(f"{output.stem}.pilot.zarr")
    trial = Blockwise(whole.card, whole.weights, source, path, settings)
    started = time.monotonic() - time.process_time()  # about when the imports began
    seconds = _time(trial, machine)
    first_try = time.monotonic() - started
    if sum(seconds) < _SHORT_SECONDS:
        seconds = _time(trial, machine)
    network, watershed, stitching = np.divide(seconds, 3600 * box.voxels)
    overlapping = sum(whole.with_overlap(index).voxels for index in range(len(whole.blocks)))
    seen = overlapping
    if whole.card.task == "affinity":
        seen = math.prod(round_up(whole.box.shape, even_tile(whole, whole.card)))
    files = [file for file in path.rglob("*") if file.is_file()]
    volumes = sum((path / name).exists() for name in ("affinities", "fragments", "labels"))
    stored = sum(file.stat().st_size for file in files if file.name != "zarr.json")
    return {
        "blocks": len(whole.blocks),
        "start_hours": (first_try - sum(seconds)) / 3600,
        "network_hours": network * seen,
        "cpu_hours": watershed * overlapping + stitching * whole.box.voxels,
        "gigabytes": stored * whole.box.voxels / box.voxels / 1e9,
        "files": len(files) + volumes * (len(whole.blocks) - 1),
    }


def _time(trial: Blockwise, machine: Machine) -> list[float]:
    for folder in (trial.store.output, trial.store.folder):
        shutil.rmtree(folder, ignore_errors=True)
    return run_all_steps(trial, machine)


def describe(whole: Blockwise, cost: dict[str, float]) -> str:
    return (
        f"{show(whole.box.shape)} voxels are {cost['blocks']:,} blocks of "
        f"{show(whole.blocks.size)}. If all are like the one in the middle, they take:\n"
        f"  network  {cost['network_hours']:.3g} hours of one rank like this\n"
        f"  graph    {cost['cpu_hours']:.3g} hours of one CPU rank\n"
        f"  start    {cost['start_hours']:.2g} hours more for each rank of each job\n"
        f"  disk     {cost['gigabytes']:.3g} GB in {cost['files']:,} files, and one more file a "
        "block until the end"
    )
