"""The grey values of a volume's tissue, and the scale at which a model has to see them."""

import math
import random
from collections.abc import Iterable

import numpy as np

from ffnflow.geometry import Box, Tiles, add, half, vec3
from ffnflow.settings.cards import Normalisation, Scale
from ffnflow.volumes.blank import blank_in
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
_USUAL_IN_8_BITS = Scale(mean=128, stddev=40)


def grey_in(
    image: Volume, boxes: Iterable[Box], with_blank: bool = False
) -> tuple[Scale | None, int]:
    """The mean and stddev of the voxels that are not blank, if they vary; and their number."""
    parts = []  # the number, mean and variance of each section's
    for box in boxes:
        voxels = image.read(box)
        tissue = np.isfinite(voxels)
        if not with_blank:
            tissue &= ~blank_in(image.read, image.box, box)
        sections = (one[kept].astype(float) for one, kept in zip(voxels, tissue, strict=True))
        parts += [(len(one), one.mean(), one.var()) for one in sections if len(one)]
    if not parts:
        return None, 0
    counts, means, variances = np.transpose(parts)
    mean = np.average(means, weights=counts)
    stddev = math.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))
    return _rounded(mean, stddev) if stddev else None, int(counts.sum())


def grey_of(image: Volume, box: Box, with_blank: bool = False) -> Scale | None:
    """Of a sample, if the box is large."""
    tiles = Tiles(box, _TILE)
    for most in _SAMPLES:
        chosen = sorted(random.Random(0).sample(range(len(tiles)), min(most, len(tiles))))
        grey, voxels = grey_in(image, (tiles[index] for index in chosen), with_blank)
        if voxels >= _ENOUGH_VOXELS or most >= len(tiles):
            break
    return grey


def grey_around(image: Volume, box: Box) -> Scale | None:
    """With its surroundings, so that parts of one image measure alike."""
    size = vec3(map(min, map(max, box.shape, _LEAST_REGION), image.shape))
    start = np.subtract(add(box.start, half(box.shape)), half(size))
    start = start.clip(0, np.subtract(image.shape, size))
    return grey_of(image, Box.of_shape(size).shift(vec3(start)))


def measured_box(volume: LabelledVolume) -> Box:
    """What decides a volume's own scale, in the image's voxels."""
    return (volume.label_box.grow(_CONTEXT) & volume.image_box).shift(volume.offset)


def fitted_scale(grey: Scale | None, model: Normalisation) -> Scale:
    """With it, tissue of these grey values looks to the network as its training images did."""
    own = Scale(mean=model.mean, stddev=model.stddev)
    if grey is None:
        return own
    if model.per_volume:
        return grey
    learnt, tolerance = _learnt_greys(model)
    if any(_are_alike(grey, one, tolerance) for one in learnt):
        return own
    gain = grey.stddev / learnt[0].stddev
    return _rounded(grey.mean + gain * (model.mean - learnt[0].mean), gain * model.stddev)


def _learnt_greys(model: Normalisation) -> tuple[list[Scale], float]:
    """What its training images may have been like, the likeliest first; and how sure that is."""
    own = Scale(mean=model.mean, stddev=model.stddev)
    if model.grey:
        return [model.grey], _ALIKE
    if not (model.mean.is_integer() and model.stddev.is_integer()):  # so they were measured
        return [own], _ALIKE
    if model.mean > model.stddev:  # such as 128 and 33
        return [own], _ROUGHLY_ALIKE
    filling_its_range = Scale(mean=model.mean + model.stddev / 2, stddev=model.stddev / 6)
    return [_USUAL_IN_8_BITS, own, filling_its_range], _ROUGHLY_ALIKE  # such as 0 and 255


def _are_alike(a: Scale, b: Scale, tolerance: float) -> bool:
    shift, gain = (a.mean - b.mean) / b.stddev, math.log2(a.stddev / b.stddev)
    return abs(shift) <= tolerance and abs(gain) <= tolerance


def _rounded(mean: float, stddev: float) -> Scale:
    """So that another machine's order of summing gives the same result."""
    return Scale(mean=float(f"{mean:.6g}"), stddev=float(f"{stddev:.6g}"))
