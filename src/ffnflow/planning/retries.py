"""Whether a failed job is queued again. Exit codes cannot tell, so this reads the job's record."""

from collections import Counter
from collections.abc import Callable

from ffnflow import layout
from ffnflow.io.outcomes import Outcome
from ffnflow.settings.jobs import Job


def _newest_checkpoint(job: Job) -> float:
    files = (
        layout.RunFiles(job.label).checkpoints.glob("*/step-*.npz") if job.saves_on_signal else ()
    )
    return max((file.stat().st_mtime for file in files), default=0)


class Retries:
    def __init__(self, tries_without_progress: int, say: Callable[[str], None]) -> None:
        self._most, self._say = tries_without_progress, say
        self._failures: Counter[tuple[str, str]] = Counter()
        self._kills: Counter[tuple[str, str]] = Counter()
        self._checkpoints: dict[tuple[str, str], float] = {}

    def kills(self, job: Job) -> int:
        """How often the job has ended without a word, as for want of memory or time."""
        return self._kills[job.rule, job.label]

    def allow_another(self, job: Job) -> bool:
        """Call once for each failure."""
        key, outcome = (job.rule, job.label), Outcome.read(job.outcome)
        status = outcome.status if outcome else "killed"
        newest, before = _newest_checkpoint(job), self._checkpoints.get(key)
        self._checkpoints[key] = newest
        # A run of many days may lose a node each day. Only failures in a row count against it.
        if status == "progressed" or (before is not None and newest > before):
            self._failures[key] = 0
        self._failures[key] += status != "progressed"
        self._kills[key] += status == "killed"
        again = status != "refused" and self._failures[key] <= self._most
        cause = outcome.message if outcome else "It was killed, or never started."
        self._say(
            f"{job.rule} {job.label}: {cause.strip()}\n"
            + ("It goes back in the queue." if again else "It is not queued again.")
        )
        return again
