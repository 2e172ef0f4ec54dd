"""Runs one job. The work is in ffnflow.stages.make_example."""

from ffnflow.settings.jobs import ExampleJob
from ffnflow.stages.runner import run_script

run_script(ExampleJob)
