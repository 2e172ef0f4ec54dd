"""Runs one job. The work is in ffnflow.stages.train_model."""

from ffnflow.settings.jobs import TrainJob
from ffnflow.stages.runner import run_script

run_script(TrainJob)
