"""Runs one job. The work is in ffnflow.stages.measure_volume."""

from ffnflow.settings.jobs import StatisticsJob
from ffnflow.stages.runner import run_script

run_script(StatisticsJob)
