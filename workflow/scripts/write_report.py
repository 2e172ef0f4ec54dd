"""Runs one job. The work is in ffnflow.stages.write_report."""

from ffnflow.settings.jobs import ReportJob
from ffnflow.stages.runner import run_script

run_script(ReportJob)
