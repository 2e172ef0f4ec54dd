"""The stream of plain patches: each slot of the batch takes a new example at every step."""

import functools
import math
from collections import deque
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from ffnflow.artifacts.documents import Arrays
from ffnflow.metrics.counts import Counts
from ffnflow.settings.training import BackendSettings
from ffnflow.training.examples import Examples, Prefetcher, Slots
from ffnflow.training.trainable import KEPT_IN_TRAINING, Finished


class Batch(NamedTuple):
    image: np.ndarray  # float32 (n, *window.input, 1)
    targets: np.ndarray  # uint8 (n, *window.output), perhaps with channels
    weights: np.ndarray  # float32, likewise


class Patch(Protocol):
    @property
    def number(self) -> int: ...

    @property
    def arrays(self) -> Batch:
        """Without the first axis."""

    def count(self, output: np.ndarray) -> Counts: ...

    def pictures(self, output: np.ndarray, training: bool) -> Arrays: ...


P = TypeVar("P", bound=Patch)


class PatchStream(Generic[P]):
    """A task supplies the two ways to load an example."""

    def __init__(
        self, examples: Examples, slots: Slots, backend: BackendSettings, training: bool
    ) -> None:
        self._examples, self._slots, self._training = examples, slots, training
        load = self._load_augmented if training else self._load_tile
        end = math.inf if training else len(examples.records)
        self._prefetcher = Prefetcher(load, slots.total, end, backend)
        self._finished: deque[Finished] = deque(maxlen=KEPT_IN_TRAINING if training else None)
        self._undrawn: list[tuple[P, np.ndarray, Counts]] = []

    def _load_augmented(self, index: int) -> P:
        raise NotImplementedError

    def _load_tile(self, index: int) -> P:
        raise NotImplementedError

    @functools.cached_property
    def active(self) -> list[P]:
        """The next batch's examples. Loaded on first use, because `restore` may come first."""
        return self._prefetcher.take_all(self._slots.mine)

    @property
    def finished(self) -> deque[Finished]:
        self._draw()
        return self._finished

    def next(self) -> Batch | None:
        arrays = [example.arrays for example in self.active]
        return Batch(*map(np.stack, zip(*arrays, strict=True))) if arrays else None

    def feed(self, outputs: np.ndarray | None) -> Counts:
        assert outputs is not None
        pairs = zip(self.active, outputs, strict=True)
        self._undrawn = [(one, output, one.count(output) + {"patches": 1}) for one, output in pairs]
        totals = sum((counts for *_, counts in self._undrawn), Counts(fovs=len(outputs)))
        if not self._training:  # in training, only a batch just before a summary is looked at
            self._draw()
        self.active = self._prefetcher.take_all(
            example.number + self._slots.total for example in self.active
        )
        return totals

    def state(self) -> list[Arrays]:
        return [{"index": np.array(example.number)} for example in self.active]

    def restore(self, state: list[Arrays]) -> None:
        self.active = self._prefetcher.take_all(int(slot["index"]) for slot in state)

    def close(self) -> None:
        self._prefetcher.close()

    def _draw(self) -> None:
        if self._training and self._undrawn:
            self._finished.clear()
        for example, output, counts in self._undrawn:
            pictures = example.pictures(output, self._training)
            self._finished.append(Finished(example.number, counts, pictures))
        self._undrawn = []
