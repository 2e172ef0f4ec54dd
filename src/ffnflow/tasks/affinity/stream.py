"""The examples of an affinity run: draw the transform, pick the place, read once, make targets."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ffnflow.artifacts.documents import Arrays
from ffnflow.augment.image import augmented_image
from ffnflow.augment.transform import Cut, Transform
from ffnflow.errors import UserError
from ffnflow.geometry import Box, Vec3, has_thick_sections
from ffnflow.metrics.boundaries import boundary_pictures, count_boundaries
from ffnflow.metrics.counts import Counts
from ffnflow.sampling.locations import random_volume, random_voxel
from ffnflow.settings.affinity import AffinityRun
from ffnflow.tasks.affinity.targets import affinities, affinity_mask, balanced, grow_boundary
from ffnflow.training.examples import Examples, Slots
from ffnflow.training.patches import Batch, PatchStream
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
class Example:
    """An output is the predicted affinities of the shortest offsets."""

    number: int
    run: AffinityRun
    volume: NormalisedVolume
    center: Vec3
    arrays: Batch
    labels: np.ndarray  # with grown boundaries
    shortest: list[int]
    seconds: Laps

    def count(self, output: np.ndarray) -> Counts:
        _, targets, weights = self.arrays
        return count_boundaries(
            targets[..., self.shortest], output, weights[..., self.shortest] > 0
        )

    def pictures(self, output: np.ndarray, training: bool) -> Arrays:
        image, z = self.arrays.image[self.run.model.training_window.middle], len(output) // 2
        targets = self.arrays.targets[z][..., self.shortest]
        return {"xy": boundary_pictures(image[z, ..., 0], targets, output[z])}


class AffinityStream(PatchStream[Example]):
    def __init__(self, run: AffinityRun, examples: Examples, slots: Slots, training: bool) -> None:
        super().__init__(examples, slots, run.backend, training)
        self._run, self._geometry = run, run.geometry
        self._offsets, self._shortest = run.model.offsets, run.model.shortest
        self._middle = Box.of_shape(self._geometry.labels.shape).shrink(self._geometry.context)
        self.timings: list[Laps] = []  # of the examples used since someone last cleared it

    def feed(self, outputs: np.ndarray | None) -> Counts:
        if self._run.records.pipeline_steps and self._slots.worker == 0:
            self.timings += [example.seconds for example in self.active]
        return super().feed(outputs)

    def _load_tile(self, index: int) -> Example:
        volume, center = self._examples.locate(index)
        window = self._geometry.window
        tile = Box.around(center, window.output)
        cut = Transform(self._geometry.labels.shape).cut()
        image = volume.channels(window.input_for(tile))
        return self._example(index, volume, center, image, cut, _truth(volume, center, cut), Laps())

    def _load_augmented(self, index: int) -> Example:
        augment, sampling = self._run.augment, self._run.sampling
        lap, rng, volumes = Laps(), self._examples.rng(index), self._examples.volumes
        volume = volumes[random_volume(rng, list(volumes), sampling.probabilities)]
        for center, image_cut, label_cut in self._places(volume, rng, lap):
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
            cause = (
                f"has sampling.min_labelled ({sampling.min_labelled}). Lower it, or narrow the box"
            )
        raise UserError(f"Volume {volume.source.name!r}: no place was found that {cause}.")

    def _places(
        self, volume: NormalisedVolume, rng: np.random.Generator, lap: Callable[[str], None]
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
            for _ in range(_PLACES if centers.voxels else 0):
                yield random_voxel(rng, centers), image, labels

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
        labelled = labels != 0 if loss.zero_is_unlabelled else None
        targets = [affinities(grown, self._offsets, middle)]
        masks = [affinity_mask(known, labelled, self._offsets, middle)]
        source = cut.box.shift(center)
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
        ids = grown[middle.slices]
        return Example(index, self._run, volume, center, batch, ids, self._shortest, lap)

    def _weigh(self, targets: np.ndarray, mask: np.ndarray) -> np.ndarray:
        loss = self._run.loss
        if loss.balance == "none":
            return mask.astype(np.float32)
        return balanced(targets, mask, loss.balance_clip, loss.balance == "each_offset")


def _truth(volume: NormalisedVolume, center: Vec3, cut: Cut) -> tuple[np.ndarray, np.ndarray]:
    """The labels, and where they are known."""
    labels = volume.labels(box := cut.box.shift(center))
    return cut.nearest(labels), cut.nearest(volume.known(box, labels))
