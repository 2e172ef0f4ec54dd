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
    centers: dict[str, list[tuple[str, list[int]]]] = {}
    for role, files in job.partitions.items():
        centers[role] = []
        shares = np.diff(np.arange(len(files) + 1) * job.patches // len(files))
        for (name, path), share in zip(sorted(files.items()), shares, strict=True):
            source = open_partitions(name, str(path))
            census = Census([source], job.margin, include_background=False, comm=machine.comm)
            quotas = census.quotas_for_total(max(share, 1))
            for shard in census.draw(quotas, np.random.default_rng(job.seed)):
                centers[role] += [(name, center) for center in shard.centers.tolist()]
    write_json(layout.RunFiles(job.label).held_out, "held-out centres", centers)
