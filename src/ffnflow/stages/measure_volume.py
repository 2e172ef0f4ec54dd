"""Mean, standard deviation and content digest of one volume."""

import logging

from ffnflow import layout
from ffnflow.io.statistics import measure
from ffnflow.settings.jobs import StatisticsJob
from ffnflow.stages.runner import Machine

log = logging.getLogger(__name__)


def measure_volume(job: StatisticsJob, machine: Machine) -> None:
    statistics = measure(job.volume)
    statistics.write(layout.statistics(job.label))
    log.info(
        f"{job.label}: mean {statistics.mean:g}, stddev {statistics.stddev:g}, "
        f"{statistics.labelled_voxels:,} labelled voxels."
    )
