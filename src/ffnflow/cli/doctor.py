"""`ffnflow doctor`: tries each part in a process of its own, where a crash is only a finding."""

import argparse
import importlib.util
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ffnflow import layout
from ffnflow.errors import UserError
from ffnflow.planning.launch import LOOPBACK, mpiexec
from ffnflow.planning.planned import PlannedJob
from ffnflow.planning.slurm import Cluster
from ffnflow.settings.jobs import ProbeJob
from ffnflow.settings.site import load_site

_SECONDS = 240
_RANKS = 2


class _Part(NamedTuple):
    name: str
    cure: str
    ranks: int = 1
    is_needed: bool = True


_PARTS = {
    "tensorflow": _Part("TensorFlow", "Reinstall ffnflow in a new environment."),
    "gpus": _Part(
        "GPUs",
        "Training will use CPUs. For GPUs, install the extra `gpu` and check `nvidia-smi`. "
        "TF_CPP_MIN_LOG_LEVEL=0 shows what TensorFlow misses.",
        is_needed=False,
    ),
    "mpi": _Part(
        "MPI",
        "Unload any other MPI, so that the launcher and mpi4py belong to the same one. On SLURM, "
        "the mpich wheel needs `srun --mpi=pmi2` as the `launcher` of site.yaml.",
        _RANKS,
    ),
    "horovod": _Part(
        "Horovod",
        "Without it, workers average their gradients through MPI. `ffnflow add-horovod` builds it "
        "against this TensorFlow and MPI.",
        _RANKS,
        is_needed=importlib.util.find_spec("horovod") is not None,
    ),
}


def doctor(arguments: argparse.Namespace) -> None:
    profile = arguments.profile
    findings = _in_a_job(profile) if profile else _here
    failed = []
    for probe, part in _PARTS.items():
        works, text = findings(probe)
        is_needed = part.is_needed or (probe == "gpus" and profile and "was given" in text)
        failure = "FAILED" if is_needed else "absent"
        print(f"{'ok' if works else failure:8}{part.name}: {text}", flush=True)
        if not works:
            print(f"{'':8}{part.cure}")
        if is_needed and not works:
            failed.append(part.name)
    if failed:
        raise UserError(f"Not working: {', '.join(failed)}.")


def _finding(output: str, ranks: int) -> tuple[bool, str]:
    """Whether every rank answered, and the probe's words or else the last thing said."""
    lines = [line for line in output.splitlines() if line.strip()]
    if failures := re.findall(r"fails: (.*)", output):
        return False, failures[0]
    answers = re.findall(r"works: (.*)", output)
    if len(answers) == ranks:
        return True, "; ".join(sorted(set(answers)))
    return False, lines[-1] if lines else "it ended without a word"


def _probe(python: str, probe: str, ranks: int) -> list[str]:
    return [python, "-m", "ffnflow.cli.probes", probe, str(ranks)]


def _here(probe: str) -> tuple[bool, str]:
    ranks = _PARTS[probe].ranks
    launcher = ["env", *LOOPBACK, *mpiexec(ranks)] if ranks > 1 else []
    command = [*launcher, *_probe(sys.executable, probe, ranks)]
    try:
        return _finding(_run(command, _SECONDS).stdout, ranks)
    except subprocess.TimeoutExpired:
        return False, f"no answer in {_SECONDS} s"


def _run(command: Sequence[str], seconds: int | None) -> subprocess.CompletedProcess[str]:
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, text=True, errors="replace", timeout=seconds, **streams)  # type: ignore[call-overload]


def _in_a_job(profile: Path) -> Callable[[str], tuple[bool, str]]:
    """Run the probes in a job that is submitted and launched like a training on two workers."""
    site = load_site(profile, layout.shipped("profiles/slurm"))
    cluster = Cluster(site, allow_cpu=False, say=print)
    planned = PlannedJob(ProbeJob(label="doctor"), ranks=_RANKS)
    with tempfile.TemporaryDirectory(prefix=".doctor-", dir=os.curdir) as folder:  # a shared disk
        lines = ["#!/bin/bash", *site.setup]
        for probe in _PARTS:
            call = cluster.launched(planned, _probe(site.python or sys.executable, probe, _RANKS))
            lines.append(f"timeout {_SECONDS} {call} > {shlex.quote(f'{folder}/{probe}')} 2>&1")
        script = Path(folder, "job.sh")
        script.write_text("\n".join([*lines, "true"]))
        options = ["--wait", "--job-name=ffnflow-doctor", f"--output={folder}/job"]
        command = ["sbatch", *options, *cluster.sbatch_options(planned, minutes=20), str(script)]
        print(f"Waiting for: {shlex.join(command)}", flush=True)
        try:
            done = _run(command, None)
        except FileNotFoundError:
            raise UserError(
                "sbatch is not on PATH. Run this on the cluster's login node."
            ) from None
        outputs = {file.name: file.read_text(errors="replace") for file in Path(folder).iterdir()}
    if done.returncode:
        said = (done.stdout + outputs.get("job", "")).strip()
        raise UserError(f"The job failed: {said}\nCheck {profile / 'site.yaml'}.")
    return lambda probe: _finding(outputs.get(probe, ""), _RANKS)
