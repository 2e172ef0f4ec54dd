"""What one pass over a volume tells: its grey values, and a digest of its content."""

import hashlib
import math
import random
from collections.abc import Sequence

import numpy as np

from ffnflow.artifacts.documents import Document
from ffnflow.errors import UserError
from ffnflow.geometry import Box, Tiles, Vec3, VoxelSize
from ffnflow.settings.cards import Normalisation
from ffnflow.settings.volumes import Membrane, VolumeSource
from ffnflow.volumes.labelled import LabelledVolume
from ffnflow.volumes.normalised import NormalisedVolume, Scale

BLOCK: Vec3 = (128, 256, 256)  # part of the digest's definition
_CONTEXT: Vec3 = (32, 32, 32)  # the image around placed labels may be far too large to read
_REACH: Vec3 = (256, 256, 256)  # beyond the context of any network
_SAMPLED_BLOCKS = 16


class ChannelStatistics(Scale):
    lowest: float
    highest: float
    digest: str


class VolumeStatistics(Document):
    kind = "volume"

    source: VolumeSource
    voxel_size: VoxelSize | None
    channels: list[ChannelStatistics]
    labels_digest: str
    foreground_digest: str | None = None
    surroundings_digest: str | None = None  # of image that lies too far out to be measured
    labelled_voxels: int
    voxels_on_blank: int = 0  # that have a label, but count as unknown because the image is blank
    sole_id: int | None = None  # if all labelled voxels have one id
    most_profiles: int = 0  # of that id, in a section of a block
    equalised: bool = False

    def seen_by(self, model: Normalisation | None, membrane: bool) -> "VolumeStatistics":
        """A model trained with one fixed scale keeps it, unless this volume was given its own."""
        image, *others = self.channels
        if model and not model.per_volume:
            unset = {key for key in ("mean", "stddev") if getattr(self.source, key) is None}
            image = image.model_copy(update=model.model_dump(include=unset))
        return self.model_copy(update={"channels": [image, *others] if membrane else [image]})

    def open(self, volumes_open: int = 1) -> NormalisedVolume:
        volume = NormalisedVolume(self.source, self.channels, volumes_open)
        volume.checks_for_blank_image = self.voxels_on_blank > 0
        return volume


class _SoleId:
    """Follows whether all labels have one id, and how many profiles it then has."""

    def __init__(self) -> None:
        self._ids: set[int] = set()
        self.most_profiles = 0

    @property
    def value(self) -> int | None:
        return min(self._ids) if len(self._ids) == 1 else None

    def add(self, section: np.ndarray, is_labelled: np.ndarray) -> None:
        if len(self._ids) > 1 or not is_labelled.any():
            return
        from scipy import ndimage  # dry runs are spared the import

        ids = section[is_labelled]
        self._ids |= {int(ids.min()), int(ids.max())}
        self.most_profiles = max(self.most_profiles, ndimage.label(is_labelled, np.ones((3, 3)))[1])


def measure(source: VolumeSource) -> VolumeStatistics:
    """Digests take fixed types, so that they follow the values and not how those are stored."""
    volume = LabelledVolume(source)
    digest, foreground, labelled = hashlib.sha256(), hashlib.sha256(), 0
    on_blank, sole_id = 0, _SoleId()
    for box in volume.label_box.blocks(BLOCK):
        labels = volume.labels(box)
        all_known = volume.known(box, labels)
        if (is_on_blank := all_known & volume.on_blank_image(box, labels)).any():
            on_blank += int(np.count_nonzero(is_on_blank))
            all_known &= ~is_on_blank
        if source.weights:
            digest.update(volume.weights(box, all_known).astype("<f4").tobytes())
        if source.foreground:
            foreground.update(np.packbits(volume.foreground(box)).tobytes())
        for ids, known in zip(labels, all_known, strict=True):
            is_labelled = known & (ids != 0)
            labelled += int(np.count_nonzero(is_labelled))
            sole_id.add(ids, is_labelled)
            digest.update(ids.astype("<u8").tobytes() + np.packbits(known).tobytes())
    of_labels = {
        "labels_digest": digest.hexdigest(),
        "foreground_digest": foreground.hexdigest() if source.foreground else None,
        "labelled_voxels": labelled,
        "voxels_on_blank": on_blank,
        "sole_id": sole_id.value,
        "most_profiles": sole_id.most_profiles,
    }
    if not volume.label_box.grow(_CONTEXT).covers(volume.image_box):
        of_labels["surroundings_digest"] = image_digest(volume, len(_channels(source)))
    return of_image(volume).model_copy(update=of_labels)


def _channels(source: VolumeSource) -> list[VolumeSource | Membrane]:
    return [source, source.membrane] if source.membrane else [source]


def image_digest(volume: LabelledVolume, channels: int) -> str:
    """Of all that a network may read for the labelled box, and of what is excluded there."""
    digest, readable = hashlib.sha256(), volume.label_box.grow(_REACH) & volume.image_box
    for box in readable.blocks((BLOCK[0], 1024, 1024)):
        for channel in range(channels):
            for section in volume.image(box, channel):
                digest.update(section.astype("<f4").tobytes())
        digest.update(np.packbits(volume.excluded(box)).tobytes())
    return digest.hexdigest()


def of_image(volume: LabelledVolume, sampled: bool = False) -> VolumeStatistics:
    """Leaves out the labels. If `sampled`, only some blocks of a large image are read."""
    source = volume.source
    tiles = Tiles(volume.label_box.grow(_CONTEXT) & volume.image_box, BLOCK)
    chosen: Sequence[int] = range(len(tiles))
    if sampled and len(tiles) > _SAMPLED_BLOCKS:
        chosen = random.Random(0).sample(chosen, _SAMPLED_BLOCKS)
    blocks = [tiles[index] for index in chosen]
    return VolumeStatistics(
        source=source,
        voxel_size=volume.voxel_size,
        channels=[_measure_channel(volume, blocks, *one) for one in enumerate(_channels(source))],
        labels_digest="",
        labelled_voxels=0,
        equalised=volume.image_volume.is_equalised,
    )


def _measure_channel(
    volume: LabelledVolume, blocks: Sequence[Box], channel: int, given: VolumeSource | Membrane
) -> ChannelStatistics:
    voxels = sum(box.voxels for box in blocks)
    digest, total, squares = hashlib.sha256(), 0.0, 0.0
    # Sums are taken around one voxel's value, against cancellation.
    pivot = float(volume.image(Box.around(blocks[0].start, (1, 1, 1)), channel).item())
    lowest = highest = pivot
    for box in blocks:
        block = volume.image(box, channel)
        lowest, highest = min(lowest, float(block.min())), max(highest, float(block.max()))
        for section in block:
            centred = section.astype(np.float64) - pivot
            total, squares = total + centred.sum(), squares + np.square(centred).sum()
            digest.update(section.astype("<f4").tobytes())
    reference = given.path if isinstance(given, Membrane) else given.image
    if not math.isfinite(squares):
        raise UserError(f"{reference} holds NaN or infinite values. Replace them with numbers.")
    mean = total / voxels
    stddev = math.sqrt(max(squares / voxels - mean**2, 0))
    if not (given.stddev or stddev):
        raise UserError(
            f"Volume {volume.source.name!r}: every voxel of {reference} in the box is {pivot:g}. "
            "Check the dataset and the box."
        )
    return ChannelStatistics(
        # Rounded, so that another machine's order of summing gives the same run.
        mean=float(f"{pivot + mean:.6g}") if given.mean is None else given.mean,
        stddev=given.stddev or float(f"{stddev:.6g}"),
        lowest=lowest,
        highest=highest,
        digest=digest.hexdigest(),
    )
