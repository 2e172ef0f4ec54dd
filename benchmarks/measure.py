"""What a whole command costs."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

FFNFLOW = Path(sys.executable).with_name("ffnflow")
MPIEXEC = Path(sys.executable).with_name("mpiexec")
_LOOPBACK = dict.fromkeys(("HYDRA_IFACE", "FI_TCP_IFACE", "UCX_NET_DEVICES"), "lo")


class Usage(NamedTuple):
    cpu_seconds: float
    seconds: float
    peak_mb: float
    printed: str
    log: str

    @property
    def numbers(self) -> list[float]:
        return list(map(float, self.printed.split()))


def measure(*command: object, cores: int = 1, **variables: str) -> Usage:
    """On this many cores, and without a GPU."""
    allowed, started = sorted(os.sched_getaffinity(0))[:cores], time.monotonic()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=log,
            env=os.environ | _LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""} | variables,
            preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
        out.seek(0), log.seek(0)
        if status:
            sys.exit(f"Failed: {' '.join(map(str, command))}\n{log.read()}")
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Usage(cpu_seconds, seconds, usage.ru_maxrss / 1024, out.read(), log.read())


def print_row(*cells: object) -> None:
    """Of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))
