"""Runs one job. The work is in ffnflow.stages.adopt_model."""

from ffnflow.settings.jobs import AdoptJob
from ffnflow.stages.runner import run_script

run_script(AdoptJob)
