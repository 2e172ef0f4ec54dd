"""Mean, standard deviation and content digest of one volume."""

from ffnflow import layout
from ffnflow.artifacts.statistics import measure, warning_about_sections
from ffnflow.log import log, warn
from ffnflow.runtime.machine import Machine
from ffnflow.settings.jobs import StatisticsJob
from ffnflow.volumes.labelled import LabelledVolume


def measure_volume(job: StatisticsJob, machine: Machine) -> None:
    statistics = measure(job.volume)
    statistics.write(layout.statistics(job.label))
    if warning := warning_about_sections(LabelledVolume(job.volume)):
        warn(warning)
    image = statistics.channels[0]
    log.info(
        f"{job.label}: mean {image.mean:g}, stddev {image.stddev:g}, "
        f"{statistics.labelled_voxels:,} labelled voxels."
    )
