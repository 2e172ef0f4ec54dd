# Connects the rules to the plan, which holds the settings and inputs of every job.

import os
import re
import sys
from contextlib import contextmanager

from ffnflow import layout
from ffnflow.errors import UserError
from ffnflow.runtime.lock import Lock
from ffnflow.planning import slurm
from ffnflow.planning import snakemake as adapters
from ffnflow.planning.launch import OneMachine
from ffnflow.planning.plan import Plan
from ffnflow.stages.checkpoint_folders import restart


@contextmanager
def without_traceback():
    try:
        yield
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


with without_traceback():
    CONFIG, SITE = adapters.load_settings(config, workflow)
    PLAN = Plan(CONFIG)

PLACE = slurm.Cluster(SITE, CONFIG.allow_cpu, logger.warning) if SITE else OneMachine()
RUN = layout.RunFiles("{run}")
PREDICTIONS = [
    *map(layout.prediction, PLAN.labels("predict_volume")),
    *map(layout.segmentation_marker, PLAN.labels("stitch_blocks")),
]

# In a module, the rules may have other names.
renamed = workflow.modifier.modify_rulename
RULES = {renamed(planned.job.rule): planned.job.rule for planned in PLAN.all_jobs()}

workflow.localrules(*map(renamed, PLACE.login_rules))

if workflow.is_main_process:
    for warning in PLAN.warnings:
        logger.warning(f"Warning: {warning}")


def prepare():
    with without_traceback():
        # Kept on the workflow, so that it is held for as long as Snakemake lives.
        workflow.ffnflow_lock = Lock(layout.LOCK, "Another Snakemake is at work here")
        if SITE:
            jobs = [planned.job for planned in PLAN.all_jobs()]
            PLACE.take_over(jobs, alone=workflow.ffnflow_lock.is_enforced)
            adapters.hand_down(CONFIG, SITE)
            adapters.decide_retries_with(deserves_another_try)
            adapters.notice_every_end()
        for name in os.environ.pop(adapters.RESTART_VARIABLE, "").split():
            restart(name)


adapters.on_start(workflow, prepare)


def deserves_another_try(job):
    if name := RULES.get(job.rule.name):
        return PLACE.allow_another_try(PLAN.job_for(name, job.wildcards).job)


def any_label(rule):
    return "|".join(map(re.escape, PLAN.labels(rule))) or "(?!)"


wildcard_constraints:
    example=any_label("make_example"),
    volume=any_label("measure_volume"),
    partition=any_label("compute_partitions"),
    geometry=any_label("build_coordinates"),
    run=any_label("evaluate_model"),
    prediction=any_label("predict_volume"),
    segmentation=any_label("stitch_blocks"),
    share=any_label("segment_blocks"),
    staged=any_label("stage_volume"),


def inputs(rule):
    def files(wildcards):
        planned = PLAN.job_for(rule, wildcards)
        return [*planned.files(), *map(ancient, planned.waits_for)]

    return files


def logs(rule, label):
    return {"text": layout.log(rule, label), "outcome": layout.outcome(rule, label)}


def threads(rule):
    return lambda wildcards: PLACE.threads(
        PLAN.job_for(rule, wildcards), workflow.cores if not SITE else 1
    )


def resources(rule):
    def resource(name):
        return lambda wildcards: PLACE.resources(PLAN.job_for(rule, wildcards)).get(name)

    submitted = SITE and rule not in PLACE.login_rules
    return {name: resource(name) for name in slurm.RESOURCES} if submitted else {}


def settings(rule):
    """The param whose change reruns the job."""
    return lambda wildcards: PLAN.job_for(rule, wildcards).fingerprint()


def command(rule):
    """Snakemake does not track a param that takes `threads`, so a new launcher reruns nothing."""
    return lambda wildcards, threads: PLACE.command(PLAN.job_for(rule, wildcards), threads)
