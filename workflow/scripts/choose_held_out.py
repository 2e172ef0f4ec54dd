"""Runs one job. The work is in ffnflow.stages.choose_held_out."""

from ffnflow.settings.jobs import HeldOutJob
from ffnflow.stages.runner import run_script

run_script(HeldOutJob)
