"""The examples of a mask run."""

from dataclasses import dataclass

import numpy as np

from ffnflow.artifacts.documents import Arrays
from ffnflow.augment.image import augmented_image
from ffnflow.augment.transform import Transform
from ffnflow.geometry import Box, Window
from ffnflow.metrics.classes import count_confusion
from ffnflow.metrics.counts import Counts
from ffnflow.metrics.overlays import overlays
from ffnflow.settings.mask import MaskRun
from ffnflow.training.streams import Batch, Patch, PatchStream
from ffnflow.volumes.normalised import NormalisedVolume


@dataclass(frozen=True)
class _Example(Patch):
    window: Window
    known: np.ndarray


class MaskStream(PatchStream[MaskRun, _Example]):
    """An output is the predicted classes."""

    def _count(self, example: _Example, output: np.ndarray) -> Counts:
        return count_confusion(example.arrays.targets, output, example.known)

    def _pictures(self, example: _Example, output: np.ndarray) -> Arrays:
        """Of the fullest section. A held-out tile of plain background has none."""
        labels, known = example.arrays.targets, example.known
        painted = (known & ((labels > 0) | (output > 0))).sum(axis=(1, 2))
        if not (self._training or painted.any()):
            return {}
        z, image = painted.argmax(), example.arrays.image[example.window.middle]
        return {"xy": overlays(image[z, ..., 0], labels[z], known[z], output[z])}

    def _load(self, index: int) -> _Example:
        return self._load_augmented(index) if self._training else self._load_tile(index)

    def _load_tile(self, index: int) -> _Example:
        """In the windows that prediction takes, so that the scores are of what users get."""
        window = self._run.model.scoring_window(self._run.segmentation)
        volume, center = self._examples.locate(index)
        tile = Box.around(center, window.output)
        image = volume.channels(window.input_for(tile))
        labels, weights, known = _truth(volume, tile)
        return _Example(index, Batch(image, labels, weights), window, known)

    def _load_augmented(self, index: int) -> _Example:
        run, window, rng = self._run, self._run.model.training_window, self._examples.rng(index)
        volume, center = self._examples.locate(index)
        kinds = run.geometry.axis_kinds(volume.voxel_size)
        transform = Transform.draw(rng, run.augment, window.input, kinds)
        factor, middle = run.sampling.norm_factor, transform.cut(window.output_box)
        image = augmented_image(volume, center, transform.cut(), run.augment, factor, rng)
        labels, weights, known = map(middle.nearest, _truth(volume, middle.box.shift(center)))
        return _Example(index, Batch(image, labels, weights), window, known)


def _truth(volume: NormalisedVolume, box: Box) -> list[np.ndarray]:
    labels = volume.labels(box)
    known = volume.known(box, labels)
    return [(labels * known).astype(np.uint8), volume.weights(box, known), known]
