"""Applies a mask model to a volume, tile by tile on any number of ranks."""

from ffnflow.runtime.machine import Machine
from ffnflow.settings.jobs import PredictJob
from ffnflow.stages.applying import driver_of


def predict_volume(job: PredictJob, machine: Machine) -> None:
    driver = driver_of(job, machine)
    driver.run()
    driver.announce()
