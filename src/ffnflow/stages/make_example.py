"""Generates a volume of the embedded example."""

import zlib

import h5py
import numpy as np

from ffnflow import layout
from ffnflow.artifacts.atomic import atomic_path
from ffnflow.sampling.phantom import branching_neurites, packed_neurites
from ffnflow.settings.jobs import ExampleJob
from ffnflow.stages.runner import Machine


def make_example(job: ExampleJob, machine: Machine) -> None:
    rng = np.random.default_rng(zlib.crc32(job.label.encode()))
    generate = branching_neurites if job.label.startswith("tracer") else packed_neurites
    arrays = generate(layout.EXAMPLE_SHAPES[job.label], rng)
    with atomic_path(layout.example(job.label)) as partial, h5py.File(partial, "w") as file:
        for name, array in zip(("raw", "labels"), arrays, strict=True):
            file.create_dataset(name, data=array, compression="gzip").attrs["resolution"] = [10] * 3
