"""The image of a training example, for every task: read, deform, change grey values, normalise."""

from collections.abc import Callable

import numpy as np

from ffnflow.artifacts.statistics import VolumeStatistics
from ffnflow.augment import grey
from ffnflow.augment.transform import Cut
from ffnflow.errors import UserError
from ffnflow.geometry import Vec3
from ffnflow.log import warn
from ffnflow.settings.augment import Augment
from ffnflow.volumes.normalised import NormalisedVolume
from ffnflow.volumes.volume import open_volume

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
            factor = _to_unit(source.dtype, norm_factor)
            image *= factor
            lap("normalise")
            for step in grey.STEPS:
                if settings := getattr(augment, step.__name__):
                    image = step(image, settings, rng)
                    lap(step.__name__)
        image -= scale.mean * factor
        image /= scale.stddev * factor
        channels.append(image)
    stacked = np.stack(channels, axis=-1) if len(channels) > 1 else channels[0][..., None]
    lap("normalise")
    return stacked


def _to_unit(dtype: np.dtype, norm_factor: float | None) -> float:
    return norm_factor or 1 / _WHITE.get(dtype.name, 1)


def check_grey_range(statistics: VolumeStatistics, norm_factor: float | None) -> None:
    reference, found = statistics.source.image, statistics.channels[0]
    factor = _to_unit(open_volume(reference).dtype, norm_factor)
    facts = f"{reference} holds values from {found.lowest:g} to {found.highest:g}"
    fitting = 1 / max(found.highest, 1e-9)
    cure = f"Set sampling.norm_factor to 1 / the value of white, such as {fitting:.6g}."
    if found.lowest < 0 or found.highest * factor > 1.001:
        cure = "Shift the image to start at 0." if found.lowest < 0 else cure
        raise UserError(f"{facts}, but augmenting grey values needs 0 to {1 / factor:g}. {cure}")
    if found.highest * factor < 0.25:  # such as 12 bits in uint16
        warn(f"{facts}, but is augmented as if white were {1 / factor:g}. {cure}")
