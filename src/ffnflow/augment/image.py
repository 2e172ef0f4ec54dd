"""The image of a training example, for every task: read, deform, change grey values, normalise."""

from collections.abc import Callable, Sequence

import numpy as np

from ffnflow.artifacts.statistics import VolumeStatistics
from ffnflow.augment import grey
from ffnflow.augment.transform import Cut
from ffnflow.errors import UserError
from ffnflow.geometry import Vec3
from ffnflow.settings.augment import Augment
from ffnflow.volumes.normalised import NormalisedVolume
from ffnflow.volumes.volume import open_volume

_WHITE = {"uint8": 255, "uint16": 65535}
_DIM = 0.25  # of white: an image that stays below this does not use its type's range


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


def fitting_norm_factor(volumes: Sequence[VolumeStatistics], given: float | None) -> float | None:
    """The `sampling.norm_factor` to augment these volumes with. None: that of each one's type.

    Noise and shifts are shares of white, and would drown 12 bits that are stored as uint16.
    """
    dtypes = [open_volume(one.source.image).dtype for one in volumes]
    dim, brightest = [], max(one.channels[0].highest for one in volumes)
    for one, dtype in zip(volumes, dtypes, strict=True):
        factor = _to_unit(dtype, given)
        _check_grey_range(one, factor)
        if one.channels[0].highest * factor < _DIM:
            dim.append(one)
    if given or not dim:
        return given
    if len(set(dtypes)) > 1:
        raise UserError(
            f"{dim[0].source.image} holds values only up to {dim[0].channels[0].highest:g}, and "
            f"the training images are of several types ({', '.join(sorted({*map(str, dtypes)}))}). "
            "To augment their grey values, save them in one type and range."
        )
    return 1 / brightest if len(dim) == len(volumes) else None


def _check_grey_range(statistics: VolumeStatistics, factor: float) -> None:
    found = statistics.channels[0]
    if found.lowest < 0:
        cure = "Shift the image to start at 0."
    elif found.highest * factor > 1.001:
        fitting = 1 / found.highest
        cure = f"Set sampling.norm_factor to 1 / the value of white, such as {fitting:.6g}."
    else:
        return
    raise UserError(
        f"{statistics.source.image} holds values from {found.lowest:g} to {found.highest:g}, but "
        f"augmenting grey values needs 0 to {1 / factor:g}. {cure}"
    )
