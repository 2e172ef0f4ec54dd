"""The one loop: next batch → gradients → apply → feed the outputs back → hooks."""

import time
from collections.abc import Callable, Sequence

from ffnflow.metrics.counts import Counts
from ffnflow.training.backends import Backend
from ffnflow.training.hooks.base import Hook, View
from ffnflow.training.progress import Mark, Progress
from ffnflow.training.task import Stream, Task


def train(
    task: Task,
    stream: Stream,
    backend: Backend,
    hooks: Sequence[Hook],
    progress: Progress,
    steps: int,
    interrupted: Callable[[], bool],
) -> None:
    """Advance `progress` to `steps`, unless a hook ends the run or any rank is interrupted."""
    is_chief = backend.comm.rank == 0
    step, totals = progress.now.step, progress.now.totals if is_chief else Counts()
    clock_start = time.monotonic() - progress.now.seconds
    [leaving] = backend.any([interrupted()])
    while step < steps and not (leaving or progress.stopped_early):
        update = task.gradients(stream.next(), step)
        step = backend.apply(update, step)
        totals += update.counts + stream.feed(update.outputs)

        seconds = time.monotonic() - clock_start
        # Rank 0 reads the clock for everyone.
        wishes = [is_chief and hook.is_due(step, seconds, progress) for hook in hooks]
        leaving, *due = backend.any([interrupted(), *wishes])
        if not (leaving or step >= steps or any(due)):
            continue
        progress.now = Mark(step, seconds, backend.sum(totals))
        for hook, is_due in zip(hooks, due, strict=True):
            ending = step >= steps or progress.stopped_early
            if is_due or (ending and hook.at_end) or (leaving and hook.at_interruption):
                view = View(task, stream, update, progress, hook.last_call(progress))
                progress.last_calls[hook.name] = progress.now
                wants_to_stop = (is_chief or hook.on_all_ranks) and hook(view)
                progress.stopped_early |= backend.any([bool(wants_to_stop)])[0]


def evaluate(task: Task, stream: Stream) -> Counts:
    """The same iteration without the update, over a stream that ends."""
    totals = Counts()
    while (batch := stream.next()) is not None:
        totals += stream.feed(task.forward(batch))
    return totals
