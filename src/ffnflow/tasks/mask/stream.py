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
from ffnflow.training.examples import Examples, Slots
from ffnflow.training.patches import Batch, PatchStream
from ffnflow.volumes.normalised import NormalisedVolume


@dataclass(frozen=True)
class _Example:
    """An output is the predicted classes."""

    number: int
    window: Window
    image: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    known: np.ndarray

    @property
    def arrays(self) -> Batch:
        return Batch(self.image, self.labels, self.weights)

    def count(self, output: np.ndarray) -> Counts:
        return count_confusion(self.labels, output, self.known)

    def pictures(self, output: np.ndarray, training: bool) -> Arrays:
        """Of the fullest section. A held-out tile of plain background has none."""
        painted = (self.known & ((self.labels > 0) | (output > 0))).sum(axis=(1, 2))
        if not (training or painted.any()):
            return {}
        z, image = painted.argmax(), self.image[self.window.middle]
        return {"xy": overlays(image[z, ..., 0], self.labels[z], self.known[z], output[z])}


class MaskStream(PatchStream[_Example]):
    def __init__(self, run: MaskRun, examples: Examples, slots: Slots, training: bool) -> None:
        super().__init__(examples, slots, run.backend, training)
        self._run = run

    def _load_tile(self, index: int) -> _Example:
        """In the windows that prediction takes, so that the scores are of what users get."""
        window = self._run.model.scoring_window(self._run.segmentation)
        volume, center = self._examples.locate(index)
        tile = Box.around(center, window.output)
        return _Example(
            index, window, volume.channels(window.input_for(tile)), *_truth(volume, tile)
        )

    def _load_augmented(self, index: int) -> _Example:
        run, window, rng = self._run, self._run.model.training_window, self._examples.rng(index)
        volume, center = self._examples.locate(index)
        kinds = run.geometry.axis_kinds(volume.voxel_size)
        transform = Transform.draw(rng, run.augment, window.input, kinds)
        factor, middle = run.sampling.norm_factor, transform.cut(window.output_box)
        image = augmented_image(volume, center, transform.cut(), run.augment, factor, rng)
        truth = map(middle.nearest, _truth(volume, middle.box.shift(center)))
        return _Example(index, window, image, *truth)


def _truth(volume: NormalisedVolume, box: Box) -> list[np.ndarray]:
    labels = volume.labels(box)
    known = volume.known(box, labels)
    return [(labels * known).astype(np.uint8), volume.weights(box, known), known]
