"""What a whole command costs."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

FFNFLOW = Path(sys.executable).with_name("ffnflow")


class Usage(NamedTuple):
    cpu_seconds: float
    seconds: float
    peak_mb: float


def measure(*command: object) -> Usage:
    started = time.monotonic()
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {command}")
    seconds = time.monotonic() - started
    return Usage(usage.ru_utime + usage.ru_stime, seconds, usage.ru_maxrss / 1024)
