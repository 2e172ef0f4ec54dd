"""Where the workflow reaches past Snakemake's public interface."""

import argparse
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Any

from ffnflow import layout
from ffnflow.artifacts.documents import read_json, write_json
from ffnflow.errors import UserError
from ffnflow.settings.config import Config, parse_config
from ffnflow.settings.site import Site, load_site
from ffnflow.settings.yaml_files import read_yaml

_SNAPSHOT_VARIABLE = "FFNFLOW_SNAPSHOT"
_SNAPSHOT = Path(".snakemake/ffnflow.json")
RESTART_VARIABLE = "FFNFLOW_RESTART"  # the runs that `ffnflow run --restart` names


def load_settings(config: dict[str, Any], workflow: Any) -> tuple[Config, Site | None]:
    if not workflow.is_main_process and _SNAPSHOT_VARIABLE in os.environ:
        snapshot = read_json(Path(os.environ[_SNAPSHOT_VARIABLE]), "snapshot")
        return parse_config(snapshot["config"]), Site.model_validate(snapshot["site"])
    if workflow.modifier.is_main_snakefile():  # Snakemake's own reading checks nothing
        for path in workflow.configfiles:
            read_yaml(Path(path))
    elif workflow.modifier.modify_path(str(layout.REPORT)) != str(layout.REPORT):
        raise UserError("ffnflow's jobs write under results/. Leave `prefix` out of the module.")
    source = ", ".join(map(str, workflow.configfiles)) or "config"
    return parse_config(config, source), _site_of_profile()


def hand_down(config: Config, site: Site) -> None:
    """Each job parses the workflow again, perhaps days later. It must use the settings that
    Snakemake planned and allocated for, whatever has been edited since."""
    settings = config.model_dump(mode="json", exclude_unset=True)
    write_json(_SNAPSHOT, "snapshot", {"config": settings, "site": site.model_dump(mode="json")})
    os.environ[_SNAPSHOT_VARIABLE] = str(_SNAPSHOT.absolute())


def _site_of_profile() -> Site | None:
    """The settings beside the `--profile`, which Snakemake does not tell a workflow about."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--profile", "--workflow-profile", action="append")
    names = parser.parse_known_args(sys.argv[1:])[0].profile or [os.getenv("SNAKEMAKE_PROFILE")]
    for name in reversed(names):
        if name and name != "none" and ((folder := _find_profile(name)) / "site.yaml").exists():
            site = load_site(folder, layout.shipped("profiles/slurm"))
            if "SLURM_CONF" in os.environ:  # the plugin drops it inside jobs, where srun needs it
                path = shlex.quote(os.environ["SLURM_CONF"])
                restore = f"if [ -r {path} ]; then export SLURM_CONF={path}; fi"
                return site.model_copy(update={"setup": [restore, *site.setup]})
            return site
    return None


def _find_profile(name: str) -> Path:
    from snakemake.cli import get_profile_dir

    # With --directory, Snakemake has left the folder in which it found the profile.
    for start in (Path.cwd(), Path(os.environ.get("PWD", ".")), Path("profiles")):
        if start.is_dir():
            with chdir(start):
                if found := get_profile_dir(name):
                    return Path(found[0]).absolute()
    raise UserError(f"Cannot find the profile {name!r} from {Path.cwd()}. Give its absolute path.")


def on_start(workflow: Any, prepare: Callable[[], None]) -> None:
    """`onstart` does nothing in a module. This runs once the including workflow has its own."""
    execute = workflow.execute

    def execute_prepared(*arguments: Any, **options: Any) -> Any:
        theirs = workflow._onstart
        workflow._onstart = lambda log: (prepare(), theirs(log))  # type: ignore[func-returns-value]
        return execute(*arguments, **options)

    workflow.execute = execute_prepared


def decide_retries_with(allow_another: Callable[[Any], bool | None]) -> None:
    """`retries:` is one fixed number for a rule. Ask about each failed job instead.

    The scheduler reads `restart_times` once for each failure. None keeps the rule's number.
    """
    from snakemake.jobs import Job

    def restart_times(job: Any) -> int:
        again = allow_another(job)
        return job.rule.restart_times if again is None else job.attempt * again

    Job.restart_times = property(restart_times)


def notice_every_end() -> None:
    """The plugin waits for ever for a job that was preempted, or that squeue has forgotten."""
    import snakemake_executor_plugin_slurm as plugin

    query = plugin.query_job_status
    seen: set[str] = set()

    async def query_job_status(*arguments: Any) -> tuple[dict[str, str] | None, float | None]:
        states, seconds = await query(*arguments)
        if states is not None:
            seen.update(states)
            # UNKNOWN makes Snakemake judge the job by its outputs.
            states = {
                job: states.get(job, "UNKNOWN").replace("PREEMPTED", "FAILED") for job in seen
            }
        return states, seconds

    plugin.query_job_status = query_job_status
