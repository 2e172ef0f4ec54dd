"""Runs one job. The work is in ffnflow.stages.stage_volume."""

from ffnflow.settings.jobs import StagingJob
from ffnflow.stages.runner import run_script

run_script(StagingJob)
