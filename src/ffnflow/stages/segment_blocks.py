"""The network's step of a segmentation, for a share of the blocks."""

from ffnflow.artifacts.parts import JobShare
from ffnflow.runtime.machine import Machine
from ffnflow.settings.jobs import NetworkBlockJob
from ffnflow.stages.applying import driver_of


def segment_blocks(job: NetworkBlockJob, machine: Machine) -> None:
    driver_of(job, machine).step(0, JobShare(*job.share))
