"""Gives each rank its GPU and its threads. This has to precede TensorFlow's first operation."""

import functools
import os
import socket
import sys
from collections import Counter
from collections.abc import Sequence

import tensorflow as tf

from ffnflow.errors import UserError
from ffnflow.log import log, warn
from ffnflow.runtime import cuda, gpus
from ffnflow.runtime.comm import Comm
from ffnflow.runtime.machine import Machine, was_given_gpu
from ffnflow.runtime.team import Team, form_team
from ffnflow.settings.training import BackendSettings


class SharedGpus(UserError):
    """A machine has more ranks than GPUs."""


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def has_tensor_cores() -> bool:
    """Without them, float16 is slower than float32."""
    return any(gpu.capability >= (7, 0) for gpu in gpus.in_use())


def has_bfloat16() -> bool:
    """Of the GPU. On CPUs that have it, oneDNN gets the gradients of some shapes wrong."""
    return any(gpu.capability >= (8, 0) for gpu in gpus.in_use())


def stated_precision(policy: str) -> str:
    """What layers of this Keras policy compute in. From the A100 on, float32 means TF32."""
    is_allowed = os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    has_tf32 = is_allowed and any(gpu.capability >= (8, 0) for gpu in gpus.in_use())
    return "float32 (TF32)" if policy == "float32" and has_tf32 else policy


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
    for machine, seen in views:
        free = [i for i, gpu in enumerate(seen) if (machine, gpu) not in taken]
        if seen and not free:
            ranks = Counter(name for name, _ in views)[machine]
            raise SharedGpus(
                f"{ranks} workers on {machine} would share GPUs: one of them sees only "
                f"{', '.join(seen)}, which others use. Start one worker for each GPU, or set "
                "CUDA_VISIBLE_DEVICES to nothing to train on CPUs."
            )
        chosen.append(free[0] if free else None)
        taken.update((machine, seen[i]) for i in free[:1])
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


def _object_to_cpus(comm: Comm, machine: Machine, has_one: bool) -> None:
    """Stop, or at least warn, if a rank has no GPU where one is expected."""
    cause = None
    if not has_one and (machine.needs_gpu or was_given_gpu() or not cuda.driver_problem()):
        cause = gpus.why_none()
    causes = {host: why for host, why in comm.allgather((socket.gethostname(), cause)) if why}
    if not causes:
        return
    hosts = sorted(causes)
    finding = f"that it can use on {', '.join(hosts)}. {causes[hosts[0]]}"
    if machine.needs_gpu:
        raise UserError(
            f"This job was given a GPU, but TensorFlow sees none {finding} To accept CPUs, set "
            "`allow_cpu: true` in the config, or for a command by hand CUDA_VISIBLE_DEVICES to "
            "nothing."
        )
    warn(f"this runs on CPUs, as TensorFlow sees no GPU {finding}")


def claim_device(team: Team, settings: BackendSettings, machine: Machine) -> str:
    """Returns what the rank computes on, for the records."""
    comm, listed = team.peers, [] if team.serves else gpus.listed()
    named = zip(visible_gpus(len(listed)), listed, strict=True)
    usable = {name: gpu for name, gpu in named if not gpu.problem()}
    views = comm.allgather((socket.gethostname(), list(usable)))
    for rank, grant in enumerate(comm.gather(_grant())):
        if grant:
            log.info(f"Rank {rank}: {grant}")
    if not team.serves:
        _object_to_cpus(comm, machine, has_one=bool(usable))
    index = assign_gpus(views)[comm.rank]
    threads = settings.intra_threads or machine.threads
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    at_once = settings.inter_threads or (0 if usable else 1)
    tf.config.threading.set_inter_op_parallelism_threads(at_once)
    if index is None:
        tf.config.set_visible_devices([], "GPU")
        _keep_to_own_cores(team.world, threads)
        return "CPU, 1 thread" if threads == 1 else f"CPU, {threads} threads"
    gpu = list(usable.values())[index]
    tf.config.set_visible_devices(gpu.device, "GPU")
    tf.config.experimental.set_memory_growth(gpu.device, True)
    gpus.try_out(gpu)
    return gpu.name


@functools.cache
def claim_device_to_infer(machine: Machine) -> None:
    if machine.is_configured:
        return
    device = claim_device(form_team(machine.comm, 0), BackendSettings(), machine)
    if has_gpu():
        log.info(f"The network runs on the {device}, in {stated_precision('float32')}.")
