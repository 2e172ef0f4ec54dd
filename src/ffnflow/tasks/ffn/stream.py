"""Moving canvases: each slot of the batch grows one object until its FOV has nowhere to go."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ffnflow.artifacts.documents import Arrays
from ffnflow.augment.image import augmented_image
from ffnflow.augment.transform import Transform
from ffnflow.geometry import Box, Vec3, add, half, vec3
from ffnflow.metrics.counts import Counts
from ffnflow.metrics.patches import count_patch, logit
from ffnflow.sampling.moves import FaceWalk, Walk, grid_offsets
from ffnflow.settings.augment import Augment
from ffnflow.settings.ffn import FfnRun
from ffnflow.training.examples import Examples, Slots
from ffnflow.training.streams import Stream

_PLANES = {"xy": 0, "xz": 1, "yz": 2}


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


class CanvasStream(Stream[FfnRun, _Example]):
    def __init__(self, run: FfnRun, examples: Examples, slots: Slots, training: bool) -> None:
        super().__init__(run, examples, slots, training)
        self._geometry, self._max_passes = run.geometry, math.inf
        if training and run.sampling.max_passes:
            self._max_passes = run.sampling.max_passes
        walk = Walk if run.sampling.policy == "fixed" else FaceWalk
        threshold = float(logit(run.sampling.move_threshold))
        self._walk = functools.partial(walk, run.geometry, threshold)

    def next(self) -> Batch | None:
        if not self.active:
            return None
        crops, geometry = [], self._geometry
        for example in self.active:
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
        for example, output in zip(self.active, outputs, strict=True):
            walk = example.walk
            example.canvas[example.window(self._geometry.output_fov, walk.offset)] = output[..., 0]
            if walk.advance(example.canvas) and len(walk.visited) < self._max_passes:
                following.append(example)
                continue
            own = self._score(example)
            self._finish(example, example.canvas, own)
            counts += own
            following += self._prefetcher.take_all([example.index + self._slots.total])
        self.active = following
        return counts

    def state(self) -> list[Arrays]:
        return [
            {
                "index": np.array(example.index),
                "canvas": example.canvas.copy(),
                "waiting": np.array(example.walk.waiting, np.int32).reshape(-1, 3),
                "visited": np.array(example.walk.visited, np.int32).reshape(-1, 3),
            }
            for example in self.active
        ]

    def restore(self, state: list[Arrays]) -> None:
        super().restore(state)
        for slot, example in zip(state, self.active, strict=True):
            example.canvas = slot["canvas"].copy()
            example.walk = self._walk(map(vec3, slot["waiting"]), map(vec3, slot["visited"]))

    def _load(self, index: int) -> _Example:
        sampling, geometry = self._run.sampling, self._geometry
        volume, center = self._examples.locate(index)
        rng = self._examples.rng(index)
        augment, transform = Augment(), Transform(geometry.patch)
        if self._training:
            augment, kinds = self._run.augment, geometry.axis_kinds(volume.voxel_size)
            transform = Transform.draw(rng, augment, geometry.patch, kinds)
        cut, middle = transform.cut(), half(geometry.patch)
        box = cut.box.shift(center)
        labels = volume.labels(box)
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

    def _pictures(self, example: _Example, output: np.ndarray) -> Arrays:
        """Slices through the centre of the scored patch. `output` is the whole canvas."""
        scored, pictures = example.window(self._geometry.scored_patch), {}
        for plane, axis in _PLANES.items():
            at = (*scored[:axis], output.shape[axis] // 2, *scored[axis + 1 :])
            grey = example.image[*at, 0] / 6 + 0.5  # ±3 standard deviations
            truth = np.where(example.known[at], example.inside[at], 0.5)
            panels = np.stack([grey, truth, expit(output[at])])
            pictures[plane] = (255 * panels.clip(0, 1)).astype(np.uint8)
        return pictures
