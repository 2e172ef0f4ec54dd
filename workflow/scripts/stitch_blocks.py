"""Runs one job. The work is in ffnflow.stages.stitch_blocks."""

from ffnflow.settings.jobs import StitchJob
from ffnflow.stages.runner import run_script

run_script(StitchJob)
