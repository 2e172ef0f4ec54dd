"""Runs one job. The work is in ffnflow.stages.build_coordinates."""

from ffnflow.settings.jobs import CoordinateJob
from ffnflow.stages.runner import run_script

run_script(CoordinateJob)
