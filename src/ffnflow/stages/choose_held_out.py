"""The centres that a run is validated and tested on. Training waits for them, so that a
held-out volume without any is found before the long job and not after it."""

import numpy as np

from ffnflow import layout
from ffnflow.io.documents import write_json
from ffnflow.io.partitions import open_partitions
from ffnflow.sampling.coordinates import Census
from ffnflow.settings.jobs import HeldOutJob
from ffnflow.stages.runner import Machine


def choose_held_out(job: HeldOutJob, machine: Machine) -> None:
    centers = {}
    for role, files in job.partitions.items():
        sources = [open_partitions(name, str(path)) for name, path in sorted(files.items())]
        census = Census(sources, job.margin, include_background=False, comm=machine.comm)
        shards = census.draw(census.quotas_for_total(job.patches), np.random.default_rng(job.seed))
        centers[role] = [
            (sources[volume].name, center)
            for shard in shards
            for volume, center in zip(shard.volumes, shard.centers.tolist(), strict=True)
        ]
    write_json(layout.RunFiles(job.label).held_out, "held-out centres", centers)
