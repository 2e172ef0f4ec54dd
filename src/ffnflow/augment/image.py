"""The image of a training example, for every task: read, deform, change grey values, normalise."""

from collections.abc import Callable

import numpy as np

from ffnflow.augment import grey
from ffnflow.augment.transform import Cut
from ffnflow.errors import UserError
from ffnflow.geometry import Vec3
from ffnflow.io.statistics import NormalisedVolume
from ffnflow.settings.augment import Augment

_WHITE = {"uint8": 255, "uint16": 65535}


def augmented_image(
    volume: NormalisedVolume,
    center: Vec3,
    cut: Cut,
    augment: Augment,
    norm_factor: float | None,
    rng: np.random.Generator,
    mirrored: bool = True,
    lap: Callable[[str], None] = lambda step: None,
) -> np.ndarray:
    """float32 (z, y, x, channels). `lap` is told of each step when it ends."""
    channels = []
    for channel, scale in enumerate(volume.scales):
        source = volume.padded_image(cut.box.shift(center), channel, mirrored)
        lap("read_image")
        image, factor = cut.linear(source), 1.0
        lap("deform_image")
        if augment.changes_grey and channel == 0:
            factor = norm_factor or 1 / _WHITE.get(source.dtype.name, 1)
            _check_range(source, factor, volume.source.image)
            image *= factor
            lap("normalise")
            for step in grey.STEPS:
                if settings := getattr(augment, step.__name__):
                    image = step(image, settings, rng)
                    lap(step.__name__)
        image -= scale.mean * factor
        image /= scale.stddev * factor
        channels.append(image)
    stacked = np.stack(channels, axis=-1)
    lap("normalise")
    return stacked


def _check_range(source: np.ndarray, factor: float, reference: str) -> None:
    low, high = float(source.min()), float(source.max())
    if low < 0 or high * factor > 1 + 1e-6:
        raise UserError(
            f"{reference} holds values from {low:g} to {high:g}, but augmenting grey values needs "
            f"0 to {1 / factor:g}. Set sampling.norm_factor to 1 / the value of white."
        )
