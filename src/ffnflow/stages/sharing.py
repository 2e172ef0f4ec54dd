"""Long work in numbered parts: shared among ranks, shown as it goes, and never done twice."""

import logging
import operator
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

from ffnflow import layout
from ffnflow.artifacts.journal import Journal
from ffnflow.errors import InterruptedRun
from ffnflow.runtime.comm import Comm
from ffnflow.runtime.lock import Lock
from ffnflow.stages.runner import Machine

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Share = tuple[int, int]  # (k, K) stands for the parts k, k + K, …

EVERYTHING: Share = (0, 1)
_PROGRESS_SECONDS = 20


class GivenUp(Exception):
    """A part that sees the request to stop may raise this. It stays to be done."""


def with_progress(items: Sequence[Item], noun: str, are_alike: bool = True) -> Iterator[Item]:
    """The time left is shown only for items that cost about the same."""
    started = logged = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) > logged + _PROGRESS_SECONDS:
            left = timedelta(seconds=round((now - started) * (len(items) / done - 1)))
            log.info(f"{noun} {done}/{len(items)}" + f"  {left} left" * are_alike)
            logged = now


def work_through(
    do: Callable[[int], object],
    count: int,
    nouns: str,
    journal: Journal,
    machine: Machine,
    share: Share = EVERYTHING,
    at_once: int = 1,
) -> float:
    """Every rank calls this. Returns the seconds that it took."""
    comm, (first, step), started = machine.comm, share, time.monotonic()
    waiting = comm.ask_chief(journal.waiting, count)
    waiting = waiting[waiting % step == first]
    log.info(f"{len(waiting):,} of {len(range(first, count, step)):,} {nouns} to go.")
    parts = with_progress(waiting[comm.rank :: comm.size].tolist(), f"This rank's {nouns}:")
    turn, finished = threading.Lock(), []

    def work() -> None:
        try:
            with suppress(GivenUp):
                while not machine.stop_request.is_set():
                    with turn:
                        if (index := next(parts, None)) is None:
                            return
                    do(index)
                    with turn:
                        journal.note(index, first)
                        finished.append(index)
        except BaseException:
            machine.stop_request.set()  # or the other threads would go on for days
            raise

    with ThreadPoolExecutor(at_once) as pool:
        others = [pool.submit(work) for _ in range(at_once - 1)]
        work()
        for other in others:
            other.result()
    if (done := comm.combine(len(finished), operator.add)) < len(waiting):
        message = f"Stopped on a signal with {len(waiting) - done:,} {nouns} to go."
        raise InterruptedRun(f"{message} The same command continues.", progressed=done > 0)
    return time.monotonic() - started


@contextmanager
def sole_writer(output: Path, comm: Comm) -> Iterator[None]:
    if comm.rank:
        yield
        return
    path = layout.unfinished(output.resolve()).with_suffix(".lock")
    with Lock(path, f"{output} is already being written"):
        yield
        path.unlink(missing_ok=True)
