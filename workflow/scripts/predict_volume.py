"""Runs one job. The work is in ffnflow.stages.apply_model."""

from ffnflow.settings.jobs import PredictJob
from ffnflow.stages.runner import run_script

run_script(PredictJob)
