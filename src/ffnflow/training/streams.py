"""Streams hand batches to the loop, and take the network's outputs back."""

import functools
import math
from collections import deque
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ffnflow.artifacts.documents import Arrays
from ffnflow.metrics.counts import Counts
from ffnflow.settings.training import RunSettings
from ffnflow.training.examples import Examples, Prefetcher, Slots

_KEPT_IN_TRAINING = 16  # finished examples, for the summaries


class Batch(NamedTuple):
    image: np.ndarray  # float32 (n, *window.input, 1)
    targets: np.ndarray  # uint8 (n, *window.output), perhaps with channels
    weights: np.ndarray  # float32, likewise


@dataclass(frozen=True)
class Patch:
    index: int
    arrays: Batch  # without the first axis


@dataclass(frozen=True)
class Finished:
    """An example that a stream is done with."""

    index: int
    counts: Counts
    # For each plane, uint8 (3, height, width), grey or with RGB after: image, truth, prediction.
    pictures: Arrays


R = TypeVar("R", bound=RunSettings)
E = TypeVar("E", bound=Any)  # an example, which has an `index`
P = TypeVar("P", bound=Patch)


class Stream(Generic[R, E]):
    """Endless and augmented for training. Otherwise each example comes once, as it is."""

    def __init__(self, run: R, examples: Examples, slots: Slots, training: bool) -> None:
        self._run, self._examples, self._slots, self._training = run, examples, slots, training
        end = math.inf if training else len(examples.records)
        self._prefetcher = Prefetcher(self._load, slots.total, end, run.backend)
        kept = _KEPT_IN_TRAINING if training else None
        self._finished: deque[Finished] = deque(maxlen=kept)
        self._undrawn: deque[tuple[E, np.ndarray, Counts]] = deque(maxlen=kept)

    @functools.cached_property
    def active(self) -> list[E]:
        """The next batch's examples. Loaded on first use, because `restore` may come first."""
        return self._prefetcher.take_all(self._slots.mine)

    @property
    def finished(self) -> deque[Finished]:
        """The latest examples in training, and all of them in evaluation."""
        self._draw()
        return self._finished

    def next(self) -> Any | None:
        """The next batch, or None once a stream that ends has ended."""
        raise NotImplementedError

    def feed(self, outputs: np.ndarray | None) -> Counts:
        """Take the outputs for the last batch, and count the examples that they complete."""
        raise NotImplementedError

    def state(self) -> list[Arrays]:
        """What each slot has consumed, never what was prefetched. Each has an `index`."""
        return [{"index": np.array(example.index)} for example in self.active]

    def restore(self, state: list[Arrays]) -> None:
        self.active = self._prefetcher.take_all(int(slot["index"]) for slot in state)

    def close(self) -> None:
        self._prefetcher.close()

    def _load(self, index: int) -> E:
        raise NotImplementedError

    def _pictures(self, example: E, output: np.ndarray) -> Arrays:
        raise NotImplementedError

    def _finish(self, example: E, output: np.ndarray, counts: Counts) -> None:
        self._undrawn.append((example, output, counts))
        if not self._training:  # in training, only the examples just before a summary are looked at
            self._draw()

    def _draw(self) -> None:
        while self._undrawn:
            example, output, counts = self._undrawn.popleft()
            self._finished.append(Finished(example.index, counts, self._pictures(example, output)))


class PatchStream(Stream[R, P]):
    """Each slot of the batch takes a new example at every step."""

    def next(self) -> Batch | None:
        arrays = [example.arrays for example in self.active]
        return Batch(*map(np.stack, zip(*arrays, strict=True))) if arrays else None

    def feed(self, outputs: np.ndarray | None) -> Counts:
        assert outputs is not None
        if self._training:  # a summary shows the last batch alone
            self._undrawn.clear()
            self._finished.clear()
        totals = Counts(fovs=len(outputs))
        for example, output in zip(self.active, outputs, strict=True):
            counts = self._count(example, output) + {"patches": 1}
            self._finish(example, output, counts)
            totals += counts
        following = [example.index + self._slots.total for example in self.active]
        self.active = self._prefetcher.take_all(following)
        return totals

    def _count(self, example: P, output: np.ndarray) -> Counts:
        raise NotImplementedError
