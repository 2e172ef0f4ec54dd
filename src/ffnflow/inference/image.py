"""The part of a volume that a model is applied to, as that model sees it."""

import functools
from typing import Any

import numpy as np

from ffnflow.artifacts.files import listing, listing_digest
from ffnflow.artifacts.statistics import image_digest, of_image
from ffnflow.errors import UserError
from ffnflow.geometry import Blocks, Box, VoxelSize, show
from ffnflow.log import log, warn
from ffnflow.settings.cards import ModelCard
from ffnflow.settings.segmentation import BlockSettings
from ffnflow.settings.volumes import VolumeSource
from ffnflow.volumes.labelled import LabelledVolume
from ffnflow.volumes.normalised import NormalisedVolume, Scale
from ffnflow.volumes.references import split_options, split_reference, without_equalising
from ffnflow.volumes.volume import open_volume

_MOST_DIGESTED = 1 << 30  # voxels; more are too many to read twice
_SHARE_OF_CACHE = 16
_SECTIONS_APART = 1e4  # times as far as they are, so that nothing is near in another section


class Image:
    """`box` is the labelled box, or else the volume's whole box, in the frame of `volume`."""

    def __init__(self, source: VolumeSource, card: ModelCard) -> None:
        if not card.model.membrane:
            source = source.model_copy(update={"membrane": None})
        elif not source.membrane:
            raise UserError(
                "The model reads a membrane map beside the image. Give it as --membrane."
            )
        if card.normalisation.equalised and not open_volume(source.image).is_equalised:
            log.info(f"Equalising {source.image}, as the model's training images were.")
            source = source.model_copy(update={"image": f"{source.image}[equalise]"})
        self.source, self._learnt = source, card.normalisation
        self._model: Any = card.model
        self.volume = NormalisedVolume(source, [], _SHARE_OF_CACHE)
        self.box, ours = self.volume.label_box, self.volume.voxel_size
        self.voxel_size: VoxelSize = ours or card.voxel_size or (1, 1, 1)
        if card.voxel_size and not np.allclose(self.voxel_size, card.voxel_size, rtol=0.1):
            learnt, given = show(card.voxel_size), show(self.voxel_size)
            warn(f"the model learnt voxels of {learnt} nm, not {given}.")
        self._scale_is_in_doubt = source.mean is None

    def scales(self, is_whole: bool) -> list[Scale]:
        """For `volume.scales`. A volume that is not held whole is measured only if it must be."""
        source, learnt = self.source, self._learnt
        if is_whole or learnt.per_volume or source.membrane:
            measured = of_image(self.volume, sampled=not is_whole)
            return list(measured.seen_by(learnt, bool(source.membrane)).channels)
        mean = learnt.mean if source.mean is None else source.mean
        return [Scale(mean=mean, stddev=source.stddev or learnt.stddev)]

    def read(self, box: Box) -> np.ndarray:
        """float32 (z, y, x, channels), mirrored beyond the volume's box."""
        channels, scale = self.volume.channels(box), self.volume.scales[0]
        if not np.isfinite(channels).all():
            raise UserError(f"{self.source.image} holds NaN or infinite values in {box}.")
        if self._scale_is_in_doubt and abs(shift := float(channels[..., 0].mean())) > 20:
            self._scale_is_in_doubt = False
            warn(
                f"{self.source.image} has grey values around "
                f"{scale.mean + shift * scale.stddev:g}, and the model learnt ones around "
                f"{scale.mean:g}. Give this volume its own mean and stddev."
            )
        return channels

    def blocks(self, settings: BlockSettings | None) -> Blocks:
        if settings is None:
            return Blocks.whole(self.box)
        return settings.cut(self.box, self._model, self.voxel_size)

    @property
    def spacing(self) -> VoxelSize:
        """The voxel size, for finding what is nearest."""
        z, y, x = self.voxel_size
        return z if self._model.spans_sections else z * _SECTIONS_APART, y, x

    @property
    def placement(self) -> dict[str, Any]:
        """The attributes of an array that covers `box`."""
        whole, start = self.volume.image_volume, self.box.shift(self.volume.offset).start
        attributes: dict[str, Any] = {"image_shape": whole.shape, "image_origin": start}
        if size := self.volume.voxel_size:
            offset_nm = np.multiply(start, size) + (whole.offset_nm or 0)
            attributes |= {"resolution": size, "offset": offset_nm.tolist()}
        return attributes

    @functools.cached_property
    def content(self) -> dict[str, Any]:
        """What a result's provenance notes of it. The names of the files play no part."""
        source, volume = self.source, self.volume
        scale: Any = {"mean": True, "stddev": True, "membrane": {"mean", "stddev"}}
        facts = {
            "the box": [str(box.shift(volume.offset)) for box in (self.box, volume.image_box)],
            "the image's place": self.placement,
            "the grey scale": source.model_dump(include=scale),
            "equalising": volume.image_volume.is_equalised,
        }
        if self.box.voxels <= _MOST_DIGESTED:
            plain = source.model_copy(update={"image": without_equalising(source.image)})
            channels = 2 if source.membrane else 1
            return facts | {"the image": image_digest(LabelledVolume(plain), channels)}
        listings = {key: _listing_of(reference) for key, reference in source.references.items()}
        return facts | {"the image": [listings, source.exclude and source.exclude.ids]}


def _listing_of(reference: str) -> list[Any]:
    files = [listing_digest(listing(path)) for path in open_volume(reference).files]
    return [split_reference(reference)[1], repr(split_options(reference)[1]), files]
