"""A volume's image as a saved model sees it."""

import logging

import numpy as np

from ffnflow.artifacts.models import ModelCard
from ffnflow.errors import UserError
from ffnflow.geometry import Box, show
from ffnflow.settings.volumes import VolumeSource
from ffnflow.volumes.labelled import checked_box
from ffnflow.volumes.volume import open_volume

log = logging.getLogger(__name__)

_CACHE_BYTES = 64 << 20


class Image:
    def __init__(self, source: VolumeSource, card: ModelCard) -> None:
        self.volume = open_volume(source.image, _CACHE_BYTES)
        self.box = checked_box(source, self.volume)
        self.mean = card.normalisation.mean if source.mean is None else source.mean
        self.stddev = source.stddev or card.normalisation.stddev
        self.voxel_size = ours = source.voxel_size or self.volume.voxel_size
        if ours and card.voxel_size and not np.allclose(ours, card.voxel_size, rtol=0.1):
            learnt = show(card.voxel_size)
            log.warning(f"Warning: the model learnt voxels of {learnt} nm, not {show(ours)}.")
        self._scale_is_in_doubt = source.mean is None

    def read(self, box: Box) -> np.ndarray:
        """float32 (z, y, x, 1)."""
        image = (self.volume.read(box).astype(np.float32) - self.mean) / self.stddev
        if not np.isfinite(image).all():
            raise UserError(f"{self.volume.reference} holds NaN or infinite values in {box}.")
        self.check_scale(image)
        return image[..., None]

    def check_scale(self, image: np.ndarray) -> None:
        """Of normalised values."""
        if self._scale_is_in_doubt and abs(shift := float(image.mean())) > 20:
            self._scale_is_in_doubt = False
            log.warning(
                f"Warning: {self.volume.reference} has grey values around "
                f"{self.mean + shift * self.stddev:g}, and the model learnt ones around "
                f"{self.mean:g}. Give this volume its own mean and stddev."
            )


def as_learnt(source: VolumeSource, card: ModelCard) -> VolumeSource:
    """Equalised, if the model's training images were."""
    if card.normalisation.equalised and not open_volume(source.image).is_equalised:
        log.info(f"Equalising {source.image}, as the model's training images were.")
        return source.model_copy(update={"image": f"{source.image}[equalise]"})
    return source
