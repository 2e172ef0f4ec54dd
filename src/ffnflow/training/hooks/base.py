"""When hooks are called, and what they see."""

from dataclasses import dataclass
from typing import ClassVar

from ffnflow.metrics.counts import Counts, ratio
from ffnflow.training.progress import Mark, Progress
from ffnflow.training.streams import Stream
from ffnflow.training.trainable import Trainable, Update


@dataclass(frozen=True)
class View:
    """The run as a hook sees it. For reading only."""

    trainable: Trainable
    stream: Stream
    update: Update | None  # this rank's latest
    progress: Progress
    since: Mark  # the hook's previous call
    is_last: bool  # no step follows in this process

    @property
    def step(self) -> int:
        return self.progress.now.step

    @property
    def counts(self) -> Counts:
        """Summed over all ranks, since the hook's previous call."""
        return self.progress.now.totals - self.since.totals

    @property
    def scores(self) -> dict[str, float]:
        return self.trainable.scores(self.counts)

    @property
    def loss(self) -> float:
        return ratio(self.counts["loss_sum"], self.counts["losses"])

    @property
    def seconds_per_step(self) -> float:
        return ratio(self.progress.now.seconds - self.since.seconds, self.step - self.since.step)

    @property
    def fovs_per_second(self) -> float:
        return ratio(self.counts["fovs"], self.progress.now.seconds - self.since.seconds)


class Hook:
    name: ClassVar[str]  # its key in checkpoints
    on_all_ranks = False
    at_interruption = False

    def __init__(self, every_steps: int = 0, every_seconds: float = 0) -> None:
        self._every_steps, self._every_seconds = every_steps, every_seconds
        self.at_end = bool(every_steps or every_seconds)

    def last_call(self, progress: Progress) -> Mark:
        return progress.last_calls.get(self.name) or Mark()

    def is_due(self, step: int, seconds: float, progress: Progress) -> bool:
        last, every = self.last_call(progress), self._every_steps
        by_steps = every > 0 and step // every > last.step // every
        return by_steps or 0 < self._every_seconds <= seconds - last.seconds

    def is_ready(self, view: View) -> bool:
        """Whether to call a due hook now; if not, it stays due. Every rank must answer alike."""
        return True

    def cut_back(self, step: int) -> None:
        """On rank 0, before training goes on from `step`: drop what will be written again."""

    def __call__(self, view: View) -> bool | None:
        """Do the hook's work. Return True to end the run here."""
        raise NotImplementedError
