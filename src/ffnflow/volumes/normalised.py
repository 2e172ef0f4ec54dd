"""A volume as a network sees it."""

from collections.abc import Sequence

import numpy as np

from ffnflow.geometry import Box
from ffnflow.settings.cards import Scale
from ffnflow.settings.volumes import VolumeSource
from ffnflow.volumes.labelled import LabelledVolume

CACHE_BYTES = 1 << 30  # for all volumes of a process


class NormalisedVolume(LabelledVolume):
    """A volume as a network sees it: the image, and with a second scale the membrane map."""

    def __init__(
        self, source: VolumeSource, scales: Sequence[Scale], volumes_open: int = 1
    ) -> None:
        super().__init__(source, CACHE_BYTES // volumes_open)
        self.scales = scales

    def channels(self, box: Box) -> np.ndarray:
        """float32 (z, y, x, channels), mirrored beyond the volume's box."""
        channels = [
            (self.padded_image(box, channel).astype(np.float32) - scale.mean) / scale.stddev
            for channel, scale in enumerate(self.scales)
        ]
        return np.stack(channels, axis=-1)
