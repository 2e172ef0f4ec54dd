"""A lock that ends with its process, so that a kill or a lost node leaves nothing stale."""

import errno
import fcntl
import os
import socket
from pathlib import Path

from ffnflow.errors import UserError
from ffnflow.log import warn


class Locked(UserError):
    pass


class Lock:
    """Taken on creation, or `Locked` says who has it. Held until `with` or the process ends."""

    def __init__(
        self, path: Path, activity: str, shared: bool = False, waits: bool = False
    ) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = file = path.open("a+")
        self.is_enforced = True
        try:
            kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            fcntl.flock(file, kind if waits else kind | fcntl.LOCK_NB)
        except BlockingIOError:
            with file:
                file.seek(0)
                holder = file.read() or "another process"
            raise Locked(f"{activity}: {holder}. Wait for it to end, or stop it.") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            warn(f"The file system cannot lock {path}, so a second start may go unnoticed.")
            self.is_enforced = False
        job = f", SLURM job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}{job}")
        file.flush()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._file.close()
