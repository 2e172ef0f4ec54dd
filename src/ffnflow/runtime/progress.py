"""Progress of long work, as a line in the log now and then."""

from tqdm import tqdm

from ffnflow.log import log

_SECONDS = 20


class _Log:
    """The file that tqdm draws on. Only rank 0's log shows anything."""

    def write(self, text: str) -> None:
        if text.strip():
            log.info(text.strip())


class Progress(tqdm):
    """Call `update` after each item, or `reach`. `update(0)` shows that a slow one is alive."""

    monitor_interval = 0  # it needs no thread

    def __init__(self, total: int, nouns: str) -> None:
        line = "{desc}: {n:,} of {total:,}, {remaining} left"
        timing = {"delay": _SECONDS, "mininterval": _SECONDS, "miniters": 0, "smoothing": 0}
        place = {"file": _Log(), "position": 0, "leave": False}
        super().__init__(desc=nouns, total=total, bar_format=line, **timing, **place)

    def reach(self, done: int) -> None:
        if self.n == 0 and done > 1:  # an earlier start has done these, or they cost nothing
            self.initial = done
        self.update(done - self.n)
