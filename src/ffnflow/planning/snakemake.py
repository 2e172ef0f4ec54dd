"""The three places where the workflow reaches past Snakemake's public interface."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ffnflow import layout
from ffnflow.settings.site import Site, load_site

_SITE_VARIABLE = "FFNFLOW_SITE"


def site_of_profile(is_main_process: bool) -> Site | None:
    """The settings beside the `--profile`, which Snakemake does not tell a workflow about.

    Each job parses the workflow again. It inherits the settings, so that they match its
    allocation even if site.yaml was edited while it waited.
    """
    if not is_main_process:
        inherited = os.environ.get(_SITE_VARIABLE)
        return Site.model_validate_json(inherited) if inherited else None
    from snakemake.cli import get_profile_dir

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--profile", "--workflow-profile", action="append")
    names = parser.parse_known_args(sys.argv[1:])[0].profile or [
        os.environ.get("SNAKEMAKE_PROFILE")
    ]
    os.environ.pop(_SITE_VARIABLE, None)
    for folder, _ in filter(None, map(get_profile_dir, filter(None, reversed(names)))):
        if (folder / "site.yaml").exists():
            site = load_site(Path(folder), layout.shipped("profiles/slurm"))
            os.environ[_SITE_VARIABLE] = site.model_dump_json()
            return site
    return None


def decide_retries_with(allow_another: Callable[[Any], bool | None]) -> None:
    """`retries:` is one fixed number for a rule. Ask about each failed job instead.

    The scheduler reads `restart_times` once for each failure. None keeps the rule's number.
    """
    from snakemake.jobs import Job

    def restart_times(job: Any) -> int:
        again = allow_another(job)
        return job.rule.restart_times if again is None else job.attempt * again

    Job.restart_times = property(restart_times)


def count_preemption_as_failure() -> None:
    """The plugin waits for ever for a job that ended PREEMPTED and was not requeued."""
    import snakemake_executor_plugin_slurm as plugin

    query = plugin.query_job_status

    async def query_job_status(*arguments: Any) -> tuple[dict[str, str] | None, float | None]:
        states, seconds = await query(*arguments)
        ended = {job: "FAILED" for job, state in (states or {}).items() if state == "PREEMPTED"}
        return states and states | ended, seconds

    plugin.query_job_status = query_job_status
