"""The one loop: next batch → gradients → apply → feed the outputs back → hooks."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ffnflow.metrics.counts import Counts
from ffnflow.runtime import devices
from ffnflow.training.backends import Backend
from ffnflow.training.hooks.base import Hook, View
from ffnflow.training.progress import Mark, Progress
from ffnflow.training.stopwatch import Stopwatch
from ffnflow.training.trainable import Stream, Trainable, Update


def _feed(stream: Stream, update: Update) -> tuple[Counts, Any]:
    return stream.feed(update.outputs), stream.next()


def _beside_gpu() -> Callable[..., Callable[[], Any]]:
    """Starts a call in a thread, so that the host works while the GPU averages and updates."""
    thread = ThreadPoolExecutor(1, "feeder")
    return lambda *call: thread.submit(*call).result


def train(
    trainable: Trainable,
    stream: Stream,
    backend: Backend,
    hooks: Sequence[Hook],
    progress: Progress,
    steps: int,
    interrupted: Callable[[], bool],
) -> None:
    """Advance `progress` to `steps`, unless a hook ends the run or any rank is interrupted."""
    is_chief, stopwatch, update = backend.comm.rank == 0, Stopwatch(), None
    batch, start = None, _beside_gpu() if devices.has_gpu() else functools.partial
    totals = progress.now.totals if is_chief else Counts()
    clock_start = time.monotonic() - progress.now.seconds
    [leaving] = backend.any([interrupted()])
    while backend.step < steps and not (leaving or progress.stopped_early):
        if backend.admits():
            batch = batch or stream.next()
            with stopwatch:
                update = trainable.gradients(batch, backend.step)
                feeding = start(_feed, stream, update)
                backend.apply(update)
            counts, batch = feeding()
            totals += update.counts + counts + stopwatch.lap()

        seconds = time.monotonic() - clock_start
        # Rank 0 reads the clock for everyone.
        wishes = [is_chief and hook.is_due(backend.step, seconds, progress) for hook in hooks]
        leaving, *due = backend.poll([interrupted(), *wishes])
        if not (leaving or backend.step >= steps or any(due)):
            continue
        progress.now = Mark(backend.step, seconds, backend.sum(totals))
        for hook, is_due in zip(hooks, due, strict=True):
            ending = backend.step >= steps or progress.stopped_early
            view = View(
                trainable, stream, update, progress, hook.last_call(progress), ending or leaving
            )
            wanted = is_due or (ending and hook.at_end) or (leaving and hook.at_interruption)
            if wanted and hook.is_ready(view):
                progress.last_calls[hook.name] = progress.now
                wants_to_stop = (is_chief or hook.on_all_ranks) and hook(view)
                progress.stopped_early |= backend.any([bool(wants_to_stop)])[0]


def evaluate(trainable: Trainable, stream: Stream, steps: int | None = None) -> Counts:
    """The same iteration without the update, until the stream ends or for `steps`."""
    totals = Counts()
    for batch in itertools.islice(iter(stream.next, None), steps):
        totals += stream.feed(trainable.forward(batch))
    return totals
