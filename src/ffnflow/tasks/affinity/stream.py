"""The examples of an affinity run: draw the transform, pick the place, read once, make targets."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ffnflow.artifacts.documents import Arrays
from ffnflow.augment.image import augmented_image
from ffnflow.augment.transform import Cut, Transform
from ffnflow.errors import UserError
from ffnflow.geometry import Box, Vec3, has_thick_sections
from ffnflow.metrics.boundaries import boundary_pictures, count_boundaries
from ffnflow.metrics.counts import Counts
from ffnflow.settings.affinity import AffinityRun
from ffnflow.tasks.affinity.places import center_among_boundaries, center_that_holds
from ffnflow.tasks.affinity.targets import (
    affinities,
    affinity_mask,
    balanced,
    grow_boundary,
    next_to_sections,
)
from ffnflow.training.examples import Examples, Slots
from ffnflow.training.streams import Batch, Patch, PatchStream
from ffnflow.volumes.normalised import NormalisedVolume

_TRANSFORMS, _PLACES = 100, 20  # tries for one example, and for each of its transforms


class Laps(defaultdict[str, float]):
    """The seconds in each step. Call it with the name of the step that has just ended."""

    def __init__(self) -> None:
        super().__init__(float)
        self._last = time.perf_counter()

    def __call__(self, step: str) -> None:
        before, self._last = self._last, time.perf_counter()
        self[step] += self._last - before


@dataclass(frozen=True)
class Example(Patch):
    volume: NormalisedVolume
    center: Vec3
    labels: np.ndarray  # with grown boundaries
    parts: np.ndarray  # 0 where nothing is known; ids compare only within one painted section
    seconds: Laps


class AffinityStream(PatchStream[AffinityRun, Example]):
    """An output is the predicted affinities of the shortest offsets."""

    def __init__(self, run: AffinityRun, examples: Examples, slots: Slots, training: bool) -> None:
        super().__init__(run, examples, slots, training)
        self._geometry = run.geometry
        self._offsets, self._shortest = run.model.offsets, run.model.shortest
        self._middle = Box.of_shape(self._geometry.labels.shape).shrink(self._geometry.context)
        self.timings: list[Laps] = []  # of the examples used since someone last cleared it

    def feed(self, outputs: np.ndarray | None) -> Counts:
        if self._run.records.pipeline_steps and self._slots.worker == 0:
            self.timings += [example.seconds for example in self.active]
        return super().feed(outputs)

    def _count(self, example: Example, output: np.ndarray) -> Counts:
        _, targets, weights = example.arrays
        known = weights[..., self._shortest] > 0
        return count_boundaries(targets[..., self._shortest], output, known)

    def _pictures(self, example: Example, output: np.ndarray) -> Arrays:
        image, z = example.arrays.image[self._run.model.training_window.middle], len(output) // 2
        targets = example.arrays.targets[z][..., self._shortest]
        return {"xy": boundary_pictures(image[z, ..., 0], targets, output[z])}

    def _load(self, index: int) -> Example:
        return self._load_augmented(index) if self._training else self._load_tile(index)

    def _load_tile(self, index: int) -> Example:
        volume, center = self._examples.locate(index)
        window = self._geometry.window
        tile = Box.around(center, window.output)
        cut = Transform(self._geometry.labels.shape).cut()
        image = volume.channels(window.input_for(tile))
        return self._example(index, volume, center, image, cut, _truth(volume, center, cut), Laps())

    def _load_augmented(self, index: int) -> Example:
        augment, sampling = self._run.augment, self._run.sampling
        lap, rng = Laps(), self._examples.rng(index)
        volume, place = self._draw_volume(index, rng)
        for center, image_cut, label_cut in self._places(volume, place, rng, lap):
            labels, known = truth = _truth(volume, center, label_cut)
            lap("read_labels")
            if (known & (labels != 0))[self._middle.slices].mean() >= sampling.min_labelled:
                factor, mirrored = sampling.norm_factor, sampling.pad_mode == "reflect"
                image = augmented_image(
                    volume, center, image_cut, augment, factor, rng, mirrored, lap
                )
                return self._example(index, volume, center, image, label_cut, truth, lap)
        cause = "holds the deformed FOV. Raise sampling.pad"
        if "read_labels" in lap:
            least = sampling.min_labelled
            cause = f"has sampling.min_labelled ({least}). Lower it, or narrow the box"
        raise UserError(f"Volume {volume.source.name!r}: no place was found that {cause}.")

    def _draw_volume(
        self, index: int, rng: np.random.Generator
    ) -> tuple[NormalisedVolume, Vec3 | None]:
        """With a place that the example must hold, if there is one."""
        volumes, probabilities = self._examples.volumes, self._run.sampling.probabilities
        odds = np.array([probabilities.get(name, 1) for name in volumes], float)
        return list(volumes.values())[rng.choice(len(odds), p=odds / odds.sum())], None

    def _places(
        self,
        volume: NormalisedVolume,
        place: Vec3 | None,
        rng: np.random.Generator,
        lap: Callable[[str], None],
    ) -> Iterator[tuple[Vec3, Cut, Cut]]:
        """Centres, each with the cuts of its image and its labels."""
        geometry, bounds = self._geometry, volume.image_box.grow(self._run.sampling.pad)
        kinds = geometry.axis_kinds(volume.voxel_size)
        for _ in range(_TRANSFORMS):
            transform = Transform.draw(rng, self._run.augment, geometry.size, kinds)
            image, labels = transform.cut(geometry.image), transform.cut(geometry.labels)
            anchor = transform.undeformed(geometry.output)
            centers = bounds.shifts_that_hold(image.box) & volume.label_box.shifts_that_hold(anchor)
            lap("draw_transform")
            if centers.voxels:
                for _ in range(_PLACES):
                    yield self._center(volume, place, centers, anchor, rng), image, labels

    def _center(
        self,
        volume: NormalisedVolume,
        place: Vec3 | None,
        centers: Box,
        output: Box,
        rng: np.random.Generator,
    ) -> Vec3:
        """One of `centers`. Its output holds the `place`, or with sparse labels some of those."""
        painting, most = volume.painting, self._run.sampling.candidates
        if not place and painting.places and (painting.boxes or self._is_unlabelled(volume)):
            place = painting.places[rng.integers(len(painting.places))]
        if place:
            return center_that_holds(place, centers, output, rng)
        return center_among_boundaries(partial(_known_labels, volume), centers, output, most, rng)

    def _is_unlabelled(self, volume: NormalisedVolume) -> bool:
        return self._run.takes_zero_as_unlabelled(volume.source, volume.painting.zero_is_unlabelled)

    def _example(
        self,
        index: int,
        volume: NormalisedVolume,
        center: Vec3,
        image: np.ndarray,
        cut: Cut,
        truth: tuple[np.ndarray, np.ndarray],
        lap: Laps,
    ) -> Example:
        """Targets come after all geometric augmentation, because offsets have directions."""
        (labels, known), loss, model, middle = truth, self._run.loss, self._run.model, self._middle
        in_plane = loss.grow_in_plane
        if in_plane is None:
            in_plane = has_thick_sections(volume.voxel_size)
        grown = grow_boundary(labels, known, loss.grow_boundary, in_plane)
        lap("grow_boundary")
        labelled = labels != 0 if self._is_unlabelled(volume) else None
        targets = [affinities(grown, self._offsets, middle)]
        source, parts = cut.box.shift(center), known
        if volume.painting.sections:
            parts = known * cut.nearest(volume.painting.numbers_in(source))
        masks = [affinity_mask(parts, labelled, self._offsets, middle)]
        if volume.painting.sections and has_thick_sections(volume.voxel_size):
            self._add_pairs_along_z(volume, truth, grown, targets[0], masks[0])
        if model.foreground:
            targets.append(cut.nearest(volume.foreground(source))[None, *middle.slices])
            masks.append(known[None, *middle.slices])
        lap("affinities")
        weights = np.concatenate(list(map(self._weigh, targets, masks)))
        if volume.source.weights:
            own = volume.weights(source, volume.known(source, volume.labels(source)))
            weights *= cut.nearest(own)[middle.slices]
        arrays = np.concatenate(targets).view(np.uint8), weights
        batch = Batch(image, *(np.ascontiguousarray(np.moveaxis(a, 0, -1)) for a in arrays))
        lap("balance")
        at = middle.slices
        return Example(index, batch, volume, center, grown[at], parts[at], lap)

    def _add_pairs_along_z(
        self,
        volume: NormalisedVolume,
        truth: tuple[np.ndarray, np.ndarray],
        grown: np.ndarray,
        targets: np.ndarray,
        mask: np.ndarray,
    ) -> None:
        """A thick section cannot be turned to stand along z. But its boundaries join nothing in
        the next section, and the core of a profile goes on there."""
        assert volume.voxel_size
        (labels, known), (z, y, x) = truth, volume.voxel_size
        rim = self._run.loss.grow_boundary + math.ceil(z / min(y, x) / 2)
        cores = grow_boundary(labels, known, rim, in_plane=True) != 0
        boundaries = known & (grown == 0)
        if self._is_unlabelled(volume):
            boundaries &= labels != 0
        for channel, offset in enumerate(self._offsets):
            if offset in ((1, 0, 0), (-1, 0, 0)):
                ones, taught = next_to_sections(cores, boundaries, known, offset, self._middle)
                targets[channel] |= ones
                mask[channel] |= taught

    def _weigh(self, targets: np.ndarray, mask: np.ndarray) -> np.ndarray:
        loss = self._run.loss
        if loss.balance == "none":
            return mask.astype(np.float32)
        return balanced(targets, mask, loss.balance_clip, loss.balance == "each_offset")


def _known_labels(volume: NormalisedVolume, box: Box) -> np.ndarray:
    labels = volume.labels(box)
    return labels * volume.known(box, labels)


def _truth(volume: NormalisedVolume, center: Vec3, cut: Cut) -> tuple[np.ndarray, np.ndarray]:
    """The labels, and where they are known."""
    box = cut.box.shift(center)
    labels = volume.labels(box)
    return cut.nearest(labels), cut.nearest(volume.known(box, labels))
