"""Plain patches: each slot of the batch takes a new example at every step."""

import functools
import math
from collections import deque
from typing import NamedTuple

import numpy as np

from ffnflow.augment.orientation import Orientation
from ffnflow.augment.rotation import Rotation
from ffnflow.geometry import Box
from ffnflow.io.documents import Arrays
from ffnflow.io.statistics import NormalisedVolume
from ffnflow.metrics.classes import count_confusion
from ffnflow.metrics.counts import Counts
from ffnflow.metrics.overlays import overlays
from ffnflow.settings.mask import MaskRun
from ffnflow.tiling import read_mirrored
from ffnflow.training.examples import Examples, Prefetcher, Slots
from ffnflow.training.task import KEPT_IN_TRAINING, Finished


class Batch(NamedTuple):
    image: np.ndarray  # float32 (n, *window.input, 1)
    labels: np.ndarray  # uint8 (n, *window.output)
    weights: np.ndarray  # float32, likewise


class _Example(NamedTuple):
    number: int
    image: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    known: np.ndarray


class PatchStream:
    """Evaluation takes the windows that prediction does, so that it scores what users get."""

    def __init__(self, run: MaskRun, examples: Examples, slots: Slots, training: bool) -> None:
        self._run, self._examples, self._slots, self._training = run, examples, slots, training
        model = run.model
        self._window = model.training_window if training else model.scoring_window(run.segmentation)
        load = self._load_augmented if training else self._load_tile
        end = math.inf if training else len(examples.records)
        self._prefetcher = Prefetcher(load, slots.total, end)
        self._finished: deque[Finished] = deque(maxlen=KEPT_IN_TRAINING if training else None)
        self._undrawn: deque[tuple[_Example, np.ndarray, Counts]] = deque(maxlen=KEPT_IN_TRAINING)

    @functools.cached_property
    def _active(self) -> list[_Example]:
        """Loaded on first use, because `restore` may come first."""
        return list(filter(None, map(self._prefetcher.take, self._slots.mine)))

    @property
    def finished(self) -> deque[Finished]:
        self._draw()
        return self._finished

    def next(self) -> Batch | None:
        if not self._active:
            return None
        arrays = ((example.image, example.labels, example.weights) for example in self._active)
        return Batch(*map(np.stack, zip(*arrays, strict=True)))

    def feed(self, outputs: np.ndarray | None) -> Counts:
        """`outputs` are the predicted classes."""
        assert outputs is not None
        totals = Counts(fovs=len(outputs))
        for example, predicted in zip(self._active, outputs, strict=True):
            counts = count_confusion(example.labels, predicted, example.known) + {"patches": 1}
            totals += counts
            self._undrawn.append((example, predicted, counts))
            if not self._training:  # in training, few examples are ever looked at
                self._draw()
        following = (example.number + self._slots.total for example in self._active)
        self._active = list(filter(None, map(self._prefetcher.take, following)))
        return totals

    def state(self) -> list[Arrays]:
        return [{"index": np.array(example.number)} for example in self._active]

    def restore(self, state: list[Arrays]) -> None:
        self._active = list(filter(None, (self._prefetcher.take(int(s["index"])) for s in state)))

    def close(self) -> None:
        self._prefetcher.close()

    def _load_tile(self, index: int) -> _Example:
        volume, center = self._examples.locate(index)
        tile = Box.around(center, self._window.output)
        image = read_mirrored(volume.channels, volume.image_box, self._window.input_for(tile))
        return _Example(index, image, *_truth(volume, tile))

    def _load_augmented(self, index: int) -> _Example:
        geometry, augment = self._run.geometry, self._run.augment
        volume, center = self._examples.locate(index)
        rng, box = self._examples.rng(index), Box.around(center, geometry.patch)
        image, truth = read_mirrored(volume.channels, volume.image_box, box), _truth(volume, box)
        if augment.rotation:
            rotate = Rotation(rng.uniform(0, 2 * math.pi), geometry.patch, geometry.fov)
            image, truth = rotate.linear(image), list(map(rotate.nearest, truth))
        orient = Orientation.draw(rng, augment, geometry.axis_kinds(volume.voxel_size))
        # The truth is cut to size last, as the network's output is, so that the two line up.
        return _Example(index, orient(image), *(orient(a)[self._window.middle] for a in truth))

    def _draw(self) -> None:
        while self._undrawn:
            example, predicted, counts = self._undrawn.popleft()
            z, image = _fullest_section(example, predicted), example.image[self._window.middle]
            sections = image[z, ..., 0], example.labels[z], example.known[z], predicted[z]
            is_empty = not (example.labels.any() or predicted[example.known].any())
            pictures = {} if is_empty and not self._training else {"xy": overlays(*sections)}
            self._finished.append(Finished(example.number, counts, pictures))


def _truth(volume: NormalisedVolume, box: Box) -> list[np.ndarray]:
    labels = volume.labels(box)
    known = volume.known(box, labels)
    return [(labels * known).astype(np.uint8), volume.weights(box, known), known]


def _fullest_section(example: _Example, predicted: np.ndarray) -> int:
    return int((example.known & ((example.labels > 0) | (predicted > 0))).sum(axis=(1, 2)).argmax())
