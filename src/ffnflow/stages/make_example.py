"""Generates a volume of the embedded example."""

import zlib

import numpy as np

from ffnflow import layout
from ffnflow.artifacts.atomic import atomic_hdf5
from ffnflow.runtime.machine import Machine
from ffnflow.sampling.phantom import branching_neurites, packed_neurites
from ffnflow.settings.jobs import ExampleJob


def make_example(job: ExampleJob, machine: Machine) -> None:
    rng = np.random.default_rng(zlib.crc32(job.label.encode()))
    generate = branching_neurites if job.label.startswith("tracer") else packed_neurites
    arrays = generate(layout.EXAMPLE_SHAPES[job.label], rng)
    with atomic_hdf5(layout.example(job.label)) as file:
        for name, array in zip(("raw", "labels"), arrays, strict=True):
            file.create_dataset(name, data=array, compression="gzip").attrs["resolution"] = [10] * 3
