"""Gives each rank its GPU and its threads. This has to precede TensorFlow's first operation."""

import functools
import os
import socket
import sys
from collections import Counter
from collections.abc import Sequence

import tensorflow as tf

from ffnflow.errors import UserError
from ffnflow.log import log
from ffnflow.runtime.comm import Comm
from ffnflow.runtime.machine import Machine
from ffnflow.runtime.team import Team, form_team
from ffnflow.settings.training import BackendSettings


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def has_tensor_cores() -> bool:
    """Without them, float16 is slower than float32."""
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return any(one.get("compute_capability", (0, 0)) >= (7, 0) for one in details)


def visible_gpus(count: int) -> list[str]:
    """Names for the `count` GPUs that TensorFlow sees, comparable between ranks of one machine."""
    listed = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    names = listed[:count] if len(listed) >= count else [str(i) for i in range(count)]
    # A cgroup renumbers the devices of each task from 0; SLURM's own numbers stay distinct.
    confined = os.environ.get("SLURM_STEP_GPUS", "")
    return [f"{name} of {confined}" if confined else name for name in names]


def assign_gpus(views: Sequence[tuple[str, Sequence[str]]]) -> list[int | None]:
    """For each rank's machine and visible GPUs, the index of a GPU that no other rank takes."""
    taken: set[tuple[str, str]] = set()
    chosen: list[int | None] = []
    for machine, gpus in views:
        free = [i for i, gpu in enumerate(gpus) if (machine, gpu) not in taken]
        if gpus and not free:
            ranks = Counter(name for name, _ in views)[machine]
            raise UserError(
                f"{ranks} workers on {machine} would share GPUs: one of them sees only "
                f"{', '.join(gpus)}, which others use. Start one worker for each GPU, or set "
                "CUDA_VISIBLE_DEVICES to nothing to train on CPUs."
            )
        chosen.append(free[0] if free else None)
        taken.update((machine, gpus[i]) for i in free[:1])
    return chosen


def _keep_to_own_cores(comm: Comm, threads: int) -> None:
    """Horovod's thread spins while it waits. On CPUs that costs the networks a third of their
    time, unless it wakes less often and stays on its own rank's cores."""
    os.environ.setdefault("HOROVOD_CYCLE_TIME", "4")  # ms
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    if len(cores) == threads * comm.local_size:  # else other jobs may be using some of them
        os.sched_setaffinity(0, cores[comm.local_rank * threads :][:threads])


def _grant() -> str | None:
    """What SLURM gave this rank, for whoever has to find out why a job sees no GPU."""
    if node := os.environ.get("SLURMD_NODENAME"):
        return f"{node}, CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '')}"
    return None


def claim_device(team: Team, settings: BackendSettings, machine: Machine) -> str:
    """Returns what the rank computes on, for the records."""
    comm, gpus = team.peers, tf.config.list_physical_devices("GPU")
    if team.serves:
        gpus = []
        tf.config.set_visible_devices([], "GPU")
    views = comm.allgather((socket.gethostname(), visible_gpus(len(gpus))))
    for rank, grant in enumerate(comm.gather(_grant())):
        if grant:
            log.info(f"Rank {rank}: {grant}")
    blind = sorted({host for host, seen in views if not seen})
    if blind and machine.needs_gpu and not team.serves:
        raise UserError(
            f"This job was given a GPU, but TensorFlow sees none on {', '.join(blind)}. Install "
            "the `gpu` extra (TF_CPP_MIN_LOG_LEVEL=0 shows what TensorFlow misses), or set "
            "`allow_cpu: true` in the config."
        )
    index = assign_gpus(views)[comm.rank]
    threads = settings.intra_threads or machine.threads
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    at_once = settings.inter_threads or (0 if gpus else 1)
    tf.config.threading.set_inter_op_parallelism_threads(at_once)
    if index is None:
        _keep_to_own_cores(team.world, threads)
        return "CPU, 1 thread" if threads == 1 else f"CPU, {threads} threads"
    tf.config.set_visible_devices(gpus[index], "GPU")
    tf.config.experimental.set_memory_growth(gpus[index], True)
    return tf.config.experimental.get_device_details(gpus[index]).get("device_name", "GPU")


@functools.cache
def claim_device_to_infer(machine: Machine) -> None:
    claim_device(form_team(machine.comm, 0), BackendSettings(), machine)
