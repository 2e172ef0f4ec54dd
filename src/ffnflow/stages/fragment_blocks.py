"""The step for CPUs that follows the network's, for a share of the blocks."""

from ffnflow.artifacts.parts import JobShare
from ffnflow.runtime.machine import Machine
from ffnflow.settings.jobs import FragmentBlockJob
from ffnflow.stages.applying import driver_of


def fragment_blocks(job: FragmentBlockJob, machine: Machine) -> None:
    driver_of(job, machine).step(1, JobShare(*job.share))
