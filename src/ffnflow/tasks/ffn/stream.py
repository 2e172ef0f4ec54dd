"""Moving canvases: each slot of the batch grows one object until its FOV has nowhere to go."""

import functools
import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ffnflow.artifacts.documents import Arrays
from ffnflow.augment.image import augmented_image
from ffnflow.augment.transform import Transform
from ffnflow.geometry import Box, Vec3, add, half, vec3
from ffnflow.metrics.counts import Counts
from ffnflow.metrics.patches import count_patch, logit
from ffnflow.sampling.moves import FaceWalk, GridWalk, Walk, grid_offsets
from ffnflow.settings.augment import Augment
from ffnflow.settings.ffn import FfnRun
from ffnflow.tasks.ffn.pictures import centre_slices
from ffnflow.training.examples import Examples, Prefetcher, Slots
from ffnflow.training.trainable import KEPT_IN_TRAINING, Finished


class Batch(NamedTuple):
    """(n, z, y, x, channels). The truth is widened only on the device, as copies cost the most."""

    image: np.ndarray  # float32
    canvas: np.ndarray  # float32
    inside: np.ndarray  # bool: the true object
    weights: np.ndarray  # float32, or bool for volumes without any


@dataclass
class _Example:
    """All arrays cover the whole patch."""

    index: int
    image: np.ndarray
    inside: np.ndarray  # the true object
    known: np.ndarray
    weights: np.ndarray
    canvas: np.ndarray  # logits
    walk: Walk

    def window(self, size: Vec3, offset: Vec3 = (0, 0, 0)) -> tuple[slice, ...]:
        return _window(self.canvas.shape, size, offset)


@functools.lru_cache(1 << 12)
def _window(patch: Vec3, size: Vec3, offset: Vec3) -> tuple[slice, ...]:
    return Box.around(add(half(patch), offset), size).slices


class CanvasStream:
    def __init__(self, run: FfnRun, examples: Examples, slots: Slots, training: bool) -> None:
        self._run, self._examples, self._slots, self._training = run, examples, slots, training
        self._geometry = run.geometry
        self._max_passes = (training and run.sampling.max_passes) or math.inf
        walk = GridWalk if run.sampling.policy == "fixed" else FaceWalk
        self._walk = functools.partial(
            walk, run.geometry, float(logit(run.sampling.move_threshold))
        )
        end = math.inf if training else len(examples.records)
        self._prefetcher = Prefetcher(self._load, slots.total, end, run.backend)
        kept = KEPT_IN_TRAINING if training else None
        self._finished: deque[Finished] = deque(maxlen=kept)
        self._undrawn: deque[tuple[_Example, Counts]] = deque(maxlen=kept)

    @property
    def finished(self) -> deque[Finished]:
        self._draw()
        return self._finished

    @functools.cached_property
    def _active(self) -> list[_Example]:
        """Loaded on first use, because `restore` may come first."""
        return self._prefetcher.take_all(self._slots.mine)

    def next(self) -> Batch | None:
        if not self._active:
            return None
        crops, geometry = [], self._geometry
        for example in self._active:
            offset = example.walk.offset
            output = (*example.window(geometry.output_fov, offset), None)
            image = example.image[example.window(geometry.fov, offset)]
            canvas = example.canvas[*example.window(geometry.canvas_fov, offset), None]
            crops.append((image, canvas, example.inside[output], example.weights[output]))
        return Batch(*map(np.stack, zip(*crops, strict=True)))

    def feed(self, outputs: np.ndarray | None) -> Counts:
        if outputs is None:
            return Counts()
        counts, following = Counts(fovs=len(outputs)), []
        for example, output in zip(self._active, outputs, strict=True):
            walk = example.walk
            example.canvas[example.window(self._geometry.output_fov, walk.offset)] = output[..., 0]
            if walk.advance(example.canvas) and len(walk.visited) < self._max_passes:
                following.append(example)
                continue
            self._undrawn.append((example, own := self._score(example)))
            counts += own
            following += self._prefetcher.take_all([example.index + self._slots.total])
        self._active = following
        if not self._training:  # in training, only the examples just before a summary are looked at
            self._draw()
        return counts

    def state(self) -> list[Arrays]:
        return [
            {
                "index": np.array(example.index),
                "canvas": example.canvas.copy(),
                "waiting": np.array(example.walk.waiting, np.int32).reshape(-1, 3),
                "visited": np.array(example.walk.visited, np.int32).reshape(-1, 3),
            }
            for example in self._active
        ]

    def restore(self, state: list[Arrays]) -> None:
        self._active = self._prefetcher.take_all(int(slot["index"]) for slot in state)
        for slot, example in zip(state, self._active, strict=True):
            example.canvas = slot["canvas"].copy()
            example.walk = self._walk(map(vec3, slot["waiting"]), map(vec3, slot["visited"]))

    def close(self) -> None:
        self._prefetcher.close()

    def _load(self, index: int) -> _Example:
        sampling, geometry = self._run.sampling, self._geometry
        volume, center = self._examples.locate(index)
        rng = self._examples.rng(index)
        augment, transform = Augment(), Transform(geometry.patch)
        if self._training:
            augment, kinds = self._run.augment, geometry.axis_kinds(volume.voxel_size)
            transform = Transform.draw(rng, augment, geometry.patch, kinds)
        cut, middle = transform.cut(), half(geometry.patch)
        labels = volume.labels(box := cut.box.shift(center))
        known = volume.known(box, labels)
        label = cut.nearest(labels)[middle]
        inside = labels == label if label else np.zeros_like(known)
        weights = volume.weights(box, known) if volume.source.weights else None
        inside, known = (np.ascontiguousarray(cut.nearest(mask)) for mask in (inside, known))
        weights = known if weights is None else np.ascontiguousarray(cut.nearest(weights))
        image = augmented_image(volume, center, cut, augment, sampling.norm_factor, rng)
        canvas = np.full(geometry.patch, logit(sampling.pad_value))
        canvas[middle] = logit(sampling.init_activation)
        offsets: list[Vec3] = [(0, 0, 0)]
        if sampling.policy == "fixed":
            shuffled = self._training and sampling.shuffle_moves
            offsets = grid_offsets(geometry, rng if shuffled else None)
        return _Example(index, image, inside, known, weights, canvas, self._walk(offsets))

    def _score(self, example: _Example) -> Counts:
        at = example.window(self._geometry.scored_patch)
        counts = count_patch(example.canvas[at], example.inside[at], example.known[at])
        return counts + {"fov_passes": len(example.walk.visited)}

    def _draw(self) -> None:
        while self._undrawn:
            example, counts = self._undrawn.popleft()
            at = example.window(self._geometry.scored_patch)
            arrays = example.image[..., 0], example.inside, example.known, example.canvas
            pictures = centre_slices(*(array[at] for array in arrays))
            self._finished.append(Finished(example.index, counts, pictures))
