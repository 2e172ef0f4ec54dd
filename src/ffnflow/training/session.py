"""Puts the parts of the loop together for one run."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from ffnflow.comm import Comm
from ffnflow.errors import InterruptedRun
from ffnflow.io.atomic import remove_partial_files
from ffnflow.io.checkpoints import Checkpoints
from ffnflow.settings.training import RunSettings
from ffnflow.training import loop
from ffnflow.training.backends import create_backend
from ffnflow.training.examples import Examples, Slots
from ffnflow.training.hooks.base import Hook
from ffnflow.training.hooks.curve import Curve, StepTable
from ffnflow.training.hooks.saving import Saver, resume
from ffnflow.training.hooks.status import StatusLine
from ffnflow.training.hooks.summaries import Summaries
from ffnflow.training.learner import Learner
from ffnflow.training.progress import Progress
from ffnflow.training.schedule import Schedule
from ffnflow.training.task import Task

log = logging.getLogger(__name__)

CURVE = "curve.csv"


class Session:
    """Trains in `folder`, from its newest checkpoint if it has one."""

    def __init__(
        self, task: Task, run: RunSettings, folder: Path, planned_steps: int, comm: Comm
    ) -> None:
        self._task, self._run, self._folder, self._comm = task, run, folder, comm
        schedule = Schedule(run.schedule, run.workers, run.batch_size, planned_steps)
        self.learner = Learner(task.parts, schedule)
        self.backend = create_backend(run, comm, self.learner)

    def train(
        self, examples: Examples, interrupted: Callable[[], bool], extra_hooks: Sequence[Hook] = ()
    ) -> Progress:
        run, comm, records = self._run, self._comm, self._run.records
        slots = Slots(run.batch_size, comm.rank, run.workers)
        checkpoints, curve = Checkpoints(self._folder), StepTable(self._folder / CURVE)
        hooks = [
            *extra_hooks,
            Curve(curve, self.learner, records.curve_steps),
            StatusLine(run.steps, records.progress_seconds),
            Summaries(self._folder / "tensorboard", self.learner, records),
            Saver(checkpoints, self.backend, records),
        ]
        with closing(self._task.stream(examples, slots, training=True)) as stream:
            progress = resume(checkpoints, comm, self.learner, stream, slots)
            first_step = progress.now.step
            if comm.rank == 0:
                remove_partial_files(self._folder)
                curve.cut_back(first_step)
            self._warn_if_past_decay()
            loop.train(self._task, stream, self.backend, hooks, progress, run.steps, interrupted)
        if progress.now.step < run.steps and not progress.stopped_early:
            raise InterruptedRun(
                f"Stopped on a signal at step {progress.now.step} of {run.steps}. "
                "The same command continues from there.",
                progressed=progress.now.step > first_step,
            )
        return progress

    def _warn_if_past_decay(self) -> None:
        schedule = self.learner.schedule
        if schedule.settings.decay == "cosine" and self._run.steps > schedule.decay_steps:
            log.warning(
                f"The cosine decay ends at step {schedule.decay_steps}, and later steps use a "
                "hundredth of the rate. A longer schedule.decay_steps starts a new training."
            )
