"""A lock that ends with its process, so that a kill or a lost node leaves nothing stale."""

import errno
import fcntl
import logging
import os
import socket
from pathlib import Path
from typing import IO

from ffnflow.errors import UserError

log = logging.getLogger(__name__)


def lock(path: Path, activity: str) -> IO[str]:
    """Take the lock, or say who has it. Closing the returned file releases it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a+")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        with file:
            file.seek(0)
            holder = file.read() or "another process"
        raise UserError(f"{activity}: {holder}. Wait for it to end, or stop it.") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        log.warning(f"The file system cannot lock {path}, so a second start would go unnoticed.")
    job = f", SLURM job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
    file.truncate(0)
    file.write(f"process {os.getpid()} on {socket.gethostname()}{job}")
    file.flush()
    return file
