"""Which example goes to which place of the batch, and loading it ahead of time."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from ffnflow.geometry import Vec3
from ffnflow.io.statistics import NormalisedVolume

T = TypeVar("T")


class Records(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> tuple[str, Vec3]:
        """A volume's name and a centre."""


@dataclass(frozen=True)
class Examples:
    """Example i is record i mod count, and all its randomness comes from (seed, i)."""

    volumes: Mapping[str, NormalisedVolume]
    records: Records
    seed: int = 0

    def locate(self, index: int) -> tuple[NormalisedVolume, Vec3]:
        name, center = self.records[index % len(self.records)]
        return self.volumes[name], center

    def rng(self, index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, index])


@dataclass(frozen=True)
class Slots:
    """One worker's share of the global batch. Slot s takes examples s, s + total, ….

    So what is learnt depends on the global batch, and not on how the workers divide it.
    """

    batch_size: int
    worker: int = 0
    workers: int = 1
    first: int = 0  # the example that slot 0 starts with

    @property
    def total(self) -> int:
        return self.batch_size * self.workers

    @property
    def mine(self) -> range:
        start = self.first + self.worker * self.batch_size
        return range(start, start + self.batch_size)


class Prefetcher(Generic[T]):
    """Loads each slot's next example in a thread while the network works on its current one."""

    def __init__(self, load: Callable[[int], T], stride: int, end: float) -> None:
        self._load, self._stride, self._end = load, stride, end
        self._thread = ThreadPoolExecutor(1, "loader")
        self._ahead: dict[int, Future[T]] = {}

    def take(self, index: int) -> T | None:
        """None past the end. An error in the thread is raised here."""
        if index >= self._end:
            return None
        example = self._ahead.pop(index, None) or self._thread.submit(self._load, index)
        if (following := index + self._stride) < self._end:
            self._ahead[following] = self._thread.submit(self._load, following)
        return example.result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
