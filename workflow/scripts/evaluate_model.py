"""Runs one job. The work is in ffnflow.stages.evaluate_model."""

from ffnflow.settings.jobs import EvaluateJob
from ffnflow.stages.runner import run_script

run_script(EvaluateJob)
