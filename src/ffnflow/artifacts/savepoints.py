"""A long loop within one part, which outlasts a stop or a kill."""

import time
from collections.abc import Callable
from pathlib import Path

from ffnflow.artifacts.documents import Arrays, read_archive, write_archive
from ffnflow.errors import InterruptedRun

_KIND = "savepoint"
SECONDS = 60.0  # between two saves


def saved_loop(
    path: Path, state: Arrays, tally: dict[str, float], count: int, turn: Callable[[int], None]
) -> None:
    """Calls `turn` with each number below `count` that an earlier start has not done.

    A turn changes `state` and `tally` in place, or raises InterruptedRun before it has.
    """
    first, saved_at = 0, time.monotonic()
    if path.exists():
        header, arrays = read_archive(path, _KIND)
        first = header["done"]
        tally.update(header["tally"])
        for name, array in arrays.items():
            state[name][...] = array

    def save(done: int) -> None:
        write_archive(path, _KIND, {"done": done, "tally": tally}, state, compress=True)

    for number in range(first, count):
        try:
            turn(number)
        except InterruptedRun as stopped:
            save(number)
            raise InterruptedRun(str(stopped), progressed=number > first) from None
        if time.monotonic() >= saved_at + SECONDS or number == count - 1:
            save(number + 1)
            saved_at = time.monotonic()
