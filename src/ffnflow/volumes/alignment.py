"""Whether labels would fit their image better if they were flipped or shifted.

Patches of the labels are compared with the image at their own place and at each other one.
"""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ffnflow.geometry import Box, Tiles, vec3
from ffnflow.volumes.blank import blank_in
from ffnflow.volumes.labelled import LabelledVolume
from ffnflow.volumes.volume import Volume

_PATCH = (1, 64, 64)
_TRIES, _MOST_PATCHES = 768, 192
_ALIKE_SECTIONS = 8  # patches so near above each other show much the same, and count as one
_LEAST_PLACES = 4  # that count
_LEAST_PIXELS = 32  # of a patch, both on boundaries and off them
_FARTHEST_SHIFT = 8  # sections
_SPREAD_BY_CHANCE = (0.5, 0.2)  # of each measure between patches; a few places understate it
# To count as better, a fit must rise by all of these:
_LEAST_GAIN = 0.1
_LEAST_FACTOR = 1.25
_LEAST_STANDARD_ERRORS = 4


@dataclass(frozen=True)
class Move:
    """What the options of the labels' reference can do."""

    flip: str = ""
    shift: int = 0

    def __str__(self) -> str:
        return f"[flip={self.flip}]" if self.flip else f"[shift={self.shift}]"


@dataclass(frozen=True)
class BetterFit:
    move: Move
    as_given: float
    as_moved: float


class _Patch:
    """Labels in a part of one section, and the boundaries between them."""

    def __init__(self, box: Box, labels: np.ndarray, known: np.ndarray) -> None:
        self.box, self._known = box, known
        self._on_boundary = np.zeros(labels.shape, bool)
        for first, second in ((np.s_[:-1, :], np.s_[1:, :]), (np.s_[:, :-1], np.s_[:, 1:])):
            differs = (labels[first] != labels[second]) & known[first] & known[second]
            self._on_boundary[first] |= differs
            self._on_boundary[second] |= differs
        numbers = np.unique(labels, return_inverse=True)[1].reshape(labels.shape) + 1
        self._groups = np.where(self._on_boundary, 0, numbers)

    @property
    def is_telling(self) -> bool:
        inside = self._known & ~self._on_boundary
        return min(int(self._on_boundary.sum()), int(inside.sum())) >= _LEAST_PIXELS

    def fit(self, image: np.ndarray | None) -> tuple[float, float]:
        """Two measures, which are NaN where there is no image to compare with.

        The contrast is (mean grey off boundaries − on them) / stddev, which suits neurons. The
        share of the variance that objects and boundaries explain suits classes.
        """
        if image is None or holds_blank(image[None]) or not np.ptp(image[self._known]):
            return np.nan, np.nan
        grey, groups = image[self._known].astype(float), self._groups[self._known]
        grey = (grey - grey.mean()) / grey.std()
        contrast = grey[groups != 0].mean() - grey[groups == 0].mean()
        squares = np.bincount(groups, grey) ** 2 / np.maximum(np.bincount(groups), 1)
        return contrast, squares.sum() / len(grey)


def holds_blank(patch: np.ndarray) -> bool:
    whole = Box.of_shape(patch.shape)
    return bool(blank_in(lambda box: patch[box.slices], whole, whole).any())


def find_better_fit(volume: LabelledVolume, whole_image: Volume) -> BetterFit | None:
    """`whole_image` is read beyond the volume's box, where a staged image is empty."""
    patches = sorted(itertools.islice(_patches(volume), _MOST_PATCHES), key=lambda p: p.box.start)
    if len(patches) < _LEAST_PLACES:
        return None

    def fits(move: Move) -> np.ndarray:
        return np.array(
            [one.fit(_image_for(one.box, move, volume, whole_image)) for one in patches]
        )

    flips = ["".join(axes) for count in (1, 2, 3) for axes in itertools.combinations("zyx", count)]
    shifts = [sign * n for n in range(1, _FARTHEST_SHIFT + 1) for sign in (1, -1)]
    moves = [*(Move(flip=axes) for axes in flips), *(Move(shift=n) for n in shifts)]
    as_given = fits(Move())
    places = np.array([one.box.start for one in patches]) // (_ALIKE_SECTIONS, 1, 1)
    better = filter(None, (_compare(move, as_given, fits(move), places) for move in moves))
    return max(better, key=lambda one: one.as_moved - one.as_given, default=None)


def _patches(volume: LabelledVolume) -> Iterator[_Patch]:
    tiles = Tiles(volume.label_box, _PATCH)
    for index in random.Random(0).sample(range(len(tiles)), min(len(tiles), _TRIES)):
        labels = volume.labels(box := tiles[index])
        patch = _Patch(box, labels[0], volume.known(box, labels)[0])
        if patch.is_telling:
            yield patch


def _image_for(box: Box, move: Move, volume: LabelledVolume, whole: Volume) -> np.ndarray | None:
    """The image that the labels of `box` would lie on, turned to match them."""
    axes = tuple("zyx".index(letter) for letter in move.flip)
    start = list(box.start)
    for axis in axes:
        start[axis] = volume.labels_shape[axis] - box.stop[axis]
    moved = Box.of_shape(box.shape).shift(vec3(start)).shift((move.shift, 0, 0))
    if volume.image_box.covers(moved):
        return np.flip(volume.image(moved), axes)[0]
    if move.flip:
        return np.flip(whole.read(moved.shift(volume.offset)), axes)[0]
    return None


def _compare(
    move: Move, as_given: np.ndarray, as_moved: np.ndarray, places: np.ndarray
) -> BetterFit | None:
    """The arrays have a row for each patch: both measures, or its rough place."""
    usable = np.isfinite(as_given + as_moved).all(axis=1)
    independent = len(np.unique(places[usable], axis=0))
    if independent < _LEAST_PLACES:
        return None
    # Membranes are bright in some images, and then the contrast is negative.
    given, moved = (
        fits[usable] * np.sign(fits[usable].mean(axis=0)) for fits in (as_given, as_moved)
    )
    before, after = given.mean(axis=0), moved.mean(axis=0)
    spread = (moved - given).std(axis=0, ddof=1)
    error = np.maximum(spread, _SPREAD_BY_CHANCE) / np.sqrt(independent)
    least_gain = np.maximum(_LEAST_GAIN, _LEAST_STANDARD_ERRORS * error)
    by_contrast, by_variance = after > np.maximum(before + least_gain, _LEAST_FACTOR * before)
    # Where classes differ in brightness, wrong labels may have more contrast than right ones.
    explains_less = after[1] < before[1] - 2 * spread[1] / np.sqrt(independent)
    if by_contrast and not explains_less:
        return BetterFit(move, before[0], after[0])
    return BetterFit(move, before[1], after[1]) if by_variance else None
