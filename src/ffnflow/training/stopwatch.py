"""Times each turn of the loop, as counts that can be summed over steps and ranks."""

import time

from ffnflow.metrics.counts import Counts

_UNTIMED_LAPS = 5  # the first steps of a process trace graphs and fill caches


class Stopwatch:
    """A `with` block marks the network's part of a lap."""

    def __init__(self) -> None:
        self._laps, self._lap_start, self._network_seconds = 0, time.perf_counter(), 0.0

    def __enter__(self) -> None:
        self._network_seconds = -time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._network_seconds += time.perf_counter()

    def lap(self) -> Counts:
        now = time.perf_counter()
        seconds, self._lap_start, self._laps = now - self._lap_start, now, self._laps + 1
        if self._laps <= _UNTIMED_LAPS:
            return Counts()
        return Counts(
            timed_steps=1,
            step_seconds=seconds,
            step_seconds_squared=seconds**2,
            network_seconds=self._network_seconds,
        )
