"""The grey values of a volume's tissue, and the scale at which a model has to see them."""

import math
import random
from collections.abc import Iterable

import numpy as np

from ffnflow.geometry import Box, Tiles, add, half, vec3
from ffnflow.settings.base import Settings
from ffnflow.settings.cards import Normalisation, Scale
from ffnflow.volumes.labelled import LabelledVolume
from ffnflow.volumes.volume import Volume

_LEAST_REGION = (64, 1024, 1024)  # a smaller box may lie in one cell, so more of the image counts
_CONTEXT = (32, 32, 32)  # the image around placed labels may be far too large to read
_TILE = (8, 256, 256)
_SAMPLES = (64, 512, 4096)  # of tiles; the later ones are for a volume that is mostly blank
_ENOUGH_VOXELS = 1 << 22
# Grey values that differ by less than this share of their spread are alike. The second is for a
# model whose own are only guessed.
_ALIKE, _ROUGHLY_ALIKE = 0.1, 0.75
_WHITES = (1, 255, 65535)
_ROUNDING = 1e-12

_Moments = tuple[int, float, float]  # the number, mean and variance of some values


class Grey(Settings):
    """Means and standard deviations. None stands for values that do not vary."""

    tissue: Scale | None
    overall: Scale | None  # with the blank voxels
    tissue_voxels: int
    voxels: int


def grey_in(image: Volume, boxes: Iterable[Box]) -> Grey:
    of_tissue, of_all = list[_Moments](), list[_Moments]()
    for box in boxes:
        for section, blank in zip(image.read(box), image.blank_in(box), strict=True):
            is_number = np.isfinite(section)
            of_all.append(_moments(section[is_number]))
            of_tissue.append(_moments(section[is_number & ~blank]) if blank.any() else of_all[-1])
    return Grey(
        tissue=_pooled(of_tissue),
        overall=_pooled(of_all),
        tissue_voxels=sum(count for count, _, _ in of_tissue),
        voxels=sum(count for count, _, _ in of_all),
    )


def _moments(values: np.ndarray) -> _Moments:
    if not len(values):
        return 0, 0, 0
    return len(values), values.mean(dtype=float), values.var(dtype=float)


def _pooled(parts: list[_Moments]) -> Scale | None:
    counts, means, variances = np.transpose(parts)
    if not counts.any():
        return None
    mean = np.average(means, weights=counts)
    stddev = math.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))
    return _rounded(mean, stddev) if stddev > _ROUNDING * abs(mean) else None


def grey_of(image: Volume, box: Box) -> Grey:
    """Of a sample, if the box is large."""
    tiles = Tiles(box, _TILE)
    for most in _SAMPLES:
        chosen = sorted(random.Random(0).sample(range(len(tiles)), min(most, len(tiles))))
        grey = grey_in(image, (tiles[index] for index in chosen))
        if grey.tissue_voxels >= _ENOUGH_VOXELS or most >= len(tiles):
            break
    return grey


def grey_around(image: Volume, box: Box) -> Grey:
    """With its surroundings, so that parts of one image measure alike."""
    size = vec3(map(min, map(max, box.shape, _LEAST_REGION), image.shape))
    start = np.subtract(add(box.start, half(box.shape)), half(size))
    start = start.clip(0, np.subtract(image.shape, size))
    return grey_of(image, Box.of_shape(size).shift(vec3(start)))


def measured_box(volume: LabelledVolume) -> Box:
    """What decides a volume's own scale, in the image's voxels."""
    return (volume.label_box.grow(_CONTEXT) & volume.image_box).shift(volume.offset)


def fitted_scale(grey: Grey | None, model: Normalisation) -> Scale:
    """With it, tissue of these grey values looks to the network as its training images did.

    A model that has not recorded those keeps its own scale for a volume that may be like them.
    """
    if not (grey and grey.tissue and grey.overall):
        return model.scale
    if not model.grey and is_like_training(grey, model):
        return grey.overall if model.per_volume else model.scale
    if model.per_volume:
        return grey.tissue
    learnt = _learnt_greys(model)[0][0]
    gain = grey.tissue.stddev / learnt.stddev
    return _rounded(grey.tissue.mean + gain * (model.mean - learnt.mean), gain * model.stddev)


def is_like_training(grey: Grey | None, model: Normalisation) -> bool:
    """Whether the model's own scale suits these grey values. Any suits a blank volume."""
    if not (grey and grey.tissue and grey.overall):
        return True
    if not model.grey and _are_alike(grey.overall, model.scale, _ALIKE):
        return True  # a model of format version 1 measured blank space too
    learnt, tolerance = _learnt_greys(model)
    return not model.per_volume and any(_are_alike(grey.tissue, one, tolerance) for one in learnt)


def _learnt_greys(model: Normalisation) -> tuple[list[Scale], float]:
    """What its training images may have been like, the likeliest first; and how sure that is."""
    own = model.scale
    if model.grey:
        return [model.grey], _ALIKE
    was_typed = all(float(f"{n:.4g}") == n for n in (own.mean, own.stddev))
    if not was_typed:
        return [own], _ALIKE
    if own.mean > 2.5 * own.stddev:  # such as 128 and 33
        return [own], _ROUGHLY_ALIKE
    # Such as 0 and 255, which tell only the range. A usual micrograph fills its middle.
    white = min(_WHITES, key=lambda one: abs(math.log(one / own.stddev)))
    return [Scale(mean=white / 2, stddev=white / 6), own], _ROUGHLY_ALIKE


def _are_alike(a: Scale, b: Scale, tolerance: float) -> bool:
    shift, gain = (a.mean - b.mean) / b.stddev, math.log2(a.stddev / b.stddev)
    return abs(shift) <= tolerance and abs(gain) <= tolerance


def _rounded(mean: float, stddev: float) -> Scale:
    """So that another machine's order of summing gives the same result."""
    return Scale(mean=float(f"{mean:.6g}"), stddev=float(f"{stddev:.6g}"))
