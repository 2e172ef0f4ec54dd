"""Segments one block, to tell what the whole volume will cost."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from ffnflow.artifacts.files import listing
from ffnflow.artifacts.groups import members
from ffnflow.geometry import Blocks, Box, half, show, vec3
from ffnflow.inference.driver import Driver
from ffnflow.inference.image import Image
from ffnflow.inference.method import Method
from ffnflow.runtime.machine import Machine

_SHORT_SECONDS = 60  # so short a trial is timed again, without compiling and filling caches


def pilot(whole: Method, output: Path, machine: Machine) -> str:
    """Returns the estimate. The block is kept beside the output, to be looked at."""
    blocks, path = whole.blocks, output.with_name(f"{output.stem}.pilot.zarr")
    corner = np.add(blocks.box.start, half(vec3(np.subtract(blocks.box.shape, blocks.size))))
    box = Box.of_shape(blocks.size).shift(vec3(corner))
    place = whole.image.resampling.covering(box).shift(whole.image.volume.offset)
    image = Image(whole.image.source.model_copy(update={"box": str(place)}), whole.card)
    image.grey, box = whole.image.grey, image.box
    trial = replace(whole, image=image, blocks=Blocks(box, box.shape, blocks.overlap))

    def seconds_of_steps() -> list[float]:
        driver = Driver(trial, path, machine, "overwrite", redo=True, batch_size=1)
        driver.run()
        return list(driver.seconds.values())

    started = time.monotonic() - time.process_time()  # about when the imports began
    seconds = seconds_of_steps()
    first_try = time.monotonic() - started
    if sum(seconds) < _SHORT_SECONDS:
        seconds = seconds_of_steps()
    start_hours = max(first_try - sum(seconds), 0) / 3600
    voxels = [*whole.voxels_of_steps(), blocks.box.voxels]
    network_hours, *cpu_hours = np.multiply(seconds, voxels) / box.voxels / 3600
    sizes = {name: size for name, size, _ in listing(path)}
    stored = sum(size for name, size in sizes.items() if not name.endswith("zarr.json"))
    volumes = members(path) & {"affinities", "fragments", "labels"}
    return (
        f"{show(blocks.box.shape)} voxels are {len(blocks):,} blocks of {show(blocks.size)}. "
        "If all are like the one in the middle, they take:\n"
        f"  network  {network_hours:.3g} hours of one rank like this\n"
        f"  graph    {sum(cpu_hours):.3g} hours of one CPU rank\n"
        f"  start    {start_hours:.2g} hours more for each rank of each job\n"
        f"  disk     {stored * blocks.box.voxels / box.voxels / 1e9:.3g} GB in "
        f"{len(sizes) + len(volumes) * (len(blocks) - 1):,} files, and one more file a block "
        "until the end"
    )
