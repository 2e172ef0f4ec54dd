"""Runs one job. The work is in ffnflow.stages.compute_partitions."""

from ffnflow.settings.jobs import PartitionJob
from ffnflow.stages.runner import run_script

run_script(PartitionJob)
