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
    equalised: bool = False

    def seen_by(self, model: Normalisation | None, membrane: bool) -> "VolumeStatistics":
        """A model trained with one fixed scale keeps it, unless this volume was given its own."""
        image, *others = self.channels
        if model and not model.per_volume:
            unset = {key for key in ("mean", "stddev") if getattr(self.source, key) is None}
            image = image.model_copy(update=model.model_dump(include=unset))
        return self.model_copy(update={"channels": [image, *others] if membrane else [image]})

    def open(self, volumes_open: int = 1) -> NormalisedVolume:
        return NormalisedVolume(self.source, self.channels, volumes_open)


def measure(source: VolumeSource) -> VolumeStatistics:
    """Digests take fixed types, so that they follow the values and not how those are stored."""
    volume = LabelledVolume(source)
    digest, foreground, labelled = hashlib.sha256(), hashlib.sha256(), 0
    for box in volume.label_box.blocks(BLOCK):
        labels = volume.labels(box)
        all_known = volume.known(box, labels)
        if source.weights:
            digest.update(volume.weights(box, all_known).astype("<f4").tobytes())
        if source.foreground:
            foreground.update(np.packbits(volume.foreground(box)).tobytes())
        for ids, known in zip(labels, all_known, strict=True):
            labelled += int(np.count_nonzero(known & (ids != 0)))
            digest.update(ids.astype("<u8").tobytes() + np.packbits(known).tobytes())
    of_labels = {
        "labels_digest": digest.hexdigest(),
        "foreground_digest": foreground.hexdigest() if source.foreground else None,
        "labelled_voxels": labelled,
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


def blank_sections(volume: LabelledVolume) -> list[int]:
    """Those of one grey value that have labels, by the image's numbers."""
    whole = volume.label_box
    lowest, highest = np.full(whole.shape[0], np.inf), np.full(whole.shape[0], -np.inf)
    for box in whole.blocks(BLOCK):
        image, at = volume.image(box), box.slices_in(whole)[0]
        lowest[at] = np.minimum(lowest[at], image.min(axis=(1, 2)))
        highest[at] = np.maximum(highest[at], image.max(axis=(1, 2)))
    sections = list(whole.blocks((1, *whole.shape[1:])))
    return [
        box.start[0] + volume.offset[0]
        for box in map(sections.__getitem__, np.flatnonzero(lowest == highest))
        if ((labels := volume.labels(box)) * volume.known(box, labels)).any()
    ]


def warning_about_sections(volume: LabelledVolume) -> str | None:
    if not (blank := " ".join(map(str, blank_sections(volume)))):
        return None
    return (
        f"Volume {volume.source.name!r} has labels in the blank sections {blank}. Add "
        f"[bad={blank}] to its image to replace them with their neighbours."
    )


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
