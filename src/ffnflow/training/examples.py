"""Which example goes to which place of the batch, and loading it ahead of time."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from ffnflow.geometry import Vec3
from ffnflow.settings.training import BackendSettings
from ffnflow.volumes.normalised import NormalisedVolume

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
    """Loads each slot's next examples in threads while the network works on its current one."""

    def __init__(
        self, load: Callable[[int], T], stride: int, end: float, settings: BackendSettings
    ) -> None:
        self._load, self._stride, self._end, self._depth = load, stride, end, settings.prefetch
        self._threads = ThreadPoolExecutor(settings.loaders, "loader")
        self._ahead: dict[int, Future[T]] = {}

    def take_all(self, indices: Iterable[int]) -> list[T]:
        """The examples of those indices that lie before the end. A thread's error is raised."""
        wanted = [index for index in indices if index < self._end]
        for turn in range(self._depth + 1):
            for index in (first + turn * self._stride for first in wanted):
                if index < self._end and index not in self._ahead:
                    self._ahead[index] = self._threads.submit(self._load, index)
        return [self._ahead.pop(index).result() for index in wanted]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
