"""Where the workflow reaches past Snakemake's public interface, and only here."""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import chdir
from pathlib import Path
from typing import Any

from ffnflow import layout
from ffnflow.artifacts.documents import read_json, write_json
from ffnflow.errors import UserError
from ffnflow.settings.config import Config, parse_config
from ffnflow.settings.jobs import Job as OurJob
from ffnflow.settings.site import Site, load_site
from ffnflow.settings.yaml_files import read_yaml

_SNAPSHOT_VARIABLE = "FFNFLOW_SNAPSHOT"
_SNAPSHOT = Path(".snakemake/ffnflow.json")


def _internal(owner: Any, name: str) -> Any:
    """Replacing an attribute that is gone would silently change nothing."""
    if not hasattr(owner, name):
        raise UserError(
            f"This Snakemake lacks `{name}`, which ffnflow relies on. Reinstall ffnflow, which "
            "brings the version that it needs."
        )
    return getattr(owner, name)


def _snapshot(workflow: Any) -> dict[str, Any]:
    path = None if workflow.is_main_process else os.environ.get(_SNAPSHOT_VARIABLE)
    return read_json(Path(path), "snapshot") if path else {}


def load_settings(config: dict[str, Any], workflow: Any) -> tuple[Config, Site | None]:
    if snapshot := _snapshot(workflow):
        return parse_config(snapshot["config"]), Site.model_validate(snapshot["site"])
    if workflow.modifier.is_main_snakefile():  # Snakemake's own reading checks nothing
        for path in workflow.configfiles:
            read_yaml(Path(path))
    elif workflow.modifier.modify_path(str(layout.REPORT)) != str(layout.REPORT):
        raise UserError("ffnflow's jobs write under results/. Leave `prefix` out of the module.")
    source = ", ".join(map(str, workflow.configfiles)) or "config"
    return parse_config(config, source), _site_of_profile()


def hand_down(config: Config, site: Site, forced: Iterable[str]) -> None:
    """Each job parses the workflow again, perhaps days later. It must use the settings that
    Snakemake planned and allocated for, whatever has been edited since."""
    settings = config.model_dump(mode="json", exclude_unset=True)
    snapshot = {"config": settings, "site": site.model_dump(mode="json"), "forced": sorted(forced)}
    write_json(_SNAPSHOT, "snapshot", snapshot)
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


def forced_among(jobs: Iterable[OurJob], workflow: Any) -> list[OurJob]:
    """By the user, with --forcerun, --force or --forceall."""
    if not workflow.is_main_process:  # which always forces the one job that it is there for
        forced = _snapshot(workflow).get("forced", ())
        return [job for job in jobs if str(job.outcome) in forced]
    asked = workflow.dag_settings
    named = set(map(Path, [*asked.forcerun, *(asked.targets if asked.forcetargets else ())]))
    rename = workflow.modifier.modify_rulename
    return [job for job in jobs if asked.forceall or named & {Path(rename(job.rule)), *job.outputs}]


def run_if(must_run: Callable[[Any], bool]) -> None:
    """Snakemake goes by the times of files and by .snakemake/, and can be told of nothing else."""
    from snakemake.dag import DAG

    update_needrun = _internal(DAG, "update_needrun")

    async def with_stale_jobs(dag: Any, *arguments: Any, **options: Any) -> Any:
        for job in filter(must_run, dag.jobs):
            _internal(dag, "forcefiles").update(job.output)
        return await update_needrun(dag, *arguments, **options)

    DAG.update_needrun = with_stale_jobs


def keep_outputs_of(is_ours: Callable[[Any], bool]) -> None:
    """Snakemake deletes a job's outputs before it starts and if it fails, and its `update` flag
    copies them instead. Ours are replaced only once the new ones are whole, and may be current."""
    from snakemake.jobs import Job

    def unless_ours(delete: Callable[..., Any]) -> Callable[..., Any]:
        async def maybe_delete(job: Any, *arguments: Any, **options: Any) -> None:
            if not is_ours(job):
                await delete(job, *arguments, **options)

        return maybe_delete

    for name in ("remove_existing_output", "cleanup"):
        setattr(Job, name, unless_ours(_internal(Job, name)))


def end_in_one_line_on_ctrl_c(workflow: Any, logger: Any) -> None:
    """Snakemake would report each job that Ctrl-C ends as a failure."""

    def stop(*_: object) -> None:
        running = (" ".join([job.rule.name, *job.wildcards]) for job in workflow.scheduler.running)
        where = ", ".join(sorted(running))
        logger.warning(
            f"Stopped {f'in {where}' if where else 'between jobs'}. The same command goes on."
        )
        logger.disabled = True
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, stop)


def on_start(workflow: Any, prepare: Callable[[], None]) -> None:
    """`onstart` does nothing in a module. This runs once the including workflow has its own."""
    execute = _internal(workflow, "execute")

    def execute_prepared(*arguments: Any, **options: Any) -> Any:
        theirs = _internal(workflow, "_onstart")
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
        if again is None:
            return job.rule.restart_times
        return job.attempt if again else 0

    _internal(Job, "restart_times")
    Job.restart_times = property(restart_times)


def notice_every_end() -> None:
    """The plugin waits for ever for a job that was preempted, or that squeue has forgotten."""
    import snakemake_executor_plugin_slurm as plugin

    query = _internal(plugin, "query_job_status")
    seen: set[str] = set()

    async def query_job_status(*arguments: Any) -> tuple[dict[str, str] | None, float | None]:
        states, seconds = await query(*arguments)
        if states is not None:
            seen.update(states)
            states = {job: states.get(job, "FAILED").replace("PREEMPTED", "FAILED") for job in seen}
        return states, seconds

    plugin.query_job_status = query_job_status
