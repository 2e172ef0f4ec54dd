"""Runs one job. The work is in ffnflow.stages.segment_blocks."""

from ffnflow.settings.jobs import NetworkBlockJob
from ffnflow.stages.runner import run_script

run_script(NetworkBlockJob)
