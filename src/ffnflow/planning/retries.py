"""Whether a failed job is queued again. Exit codes cannot tell, so this reads the job's record."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from ffnflow.artifacts.outcomes import Outcome
from ffnflow.settings.jobs import Job

# SLURM's states that explain a kill. After any other, the job may have run out of memory.
_EXPLAINED = ("TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "CANCELLED")


@dataclass
class History:
    failures: int = 0  # in a row, without progress
    unexplained_kills: int = 0
    timeouts: int = 0
    last_saved: float = 0


def _last_saved(job: Job) -> float:
    return max((file.stat().st_mtime for file in job.saved_work()), default=0)


class Retries:
    def __init__(self, tries_without_progress: int, say: Callable[[str], None]) -> None:
        self._most, self._say = tries_without_progress, say
        self._histories: dict[tuple[str, str], History] = defaultdict(History)

    def history(self, job: Job) -> History:
        return self._histories[job.rule, job.label]

    def start_afresh(self, job: Job) -> None:
        """Forget what the last try left, or one that never starts would be judged by it."""
        self.history(job).last_saved = _last_saved(job)
        outcome = Outcome.if_written(job.outcome)
        if outcome and outcome.status != "done":
            job.outcome.unlink()

    def allow_another(self, job: Job, slurm_state: str) -> bool:
        """Count a failure, and tell whether the job is queued again."""
        history, outcome = self.history(job), Outcome.if_written(job.outcome)
        if outcome is None or outcome.status == "done":
            status, cause = "killed", f"It left no record of why. SLURM's state is {slurm_state}."
            if slurm_state == "TIMEOUT":
                history.timeouts += 1
            elif slurm_state not in _EXPLAINED:
                history.unexplained_kills += 1
        else:
            status, cause = outcome.status, outcome.message.strip()
        # A run of many days may lose a node each day. Only failures in a row count against it.
        progressed = status == "progressed" or _last_saved(job) > history.last_saved
        history.failures = 0 if progressed else history.failures + 1
        again = status != "refused" and history.failures <= self._most
        verdict = "It goes back in the queue." if again else "It is not queued again."
        self._say(f"{job.rule} {job.label}: {cause}\n{verdict}")
        if again:
            self.start_afresh(job)
        return again
