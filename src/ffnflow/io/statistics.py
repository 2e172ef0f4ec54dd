"""What one pass over a volume tells: its grey values, and a digest of its content."""

import hashlib
import math
from pathlib import Path

import numpy as np

from ffnflow.errors import UserError
from ffnflow.geometry import Box, Vec3, VoxelSize
from ffnflow.io.documents import read_json, write_json
from ffnflow.io.labelled import LabelledVolume
from ffnflow.settings.base import Settings
from ffnflow.settings.volumes import VolumeSource

BLOCK: Vec3 = (128, 256, 256)  # part of the digest's definition
_CONTEXT: Vec3 = (32, 32, 32)  # the image around placed labels may be far too large to read
CACHE_BYTES = 1 << 30  # for all volumes of a process


class VolumeStatistics(Settings):
    source: VolumeSource
    shape: Vec3  # of the labelled part
    voxel_size: VoxelSize | None
    mean: float
    stddev: float
    labelled_voxels: int
    digest: str

    def write(self, path: Path) -> None:
        write_json(path, "volume", self.changed())

    @staticmethod
    def read(path: Path) -> "VolumeStatistics":
        return VolumeStatistics(**read_json(path, "volume"))


def measure(source: VolumeSource) -> VolumeStatistics:
    volume = LabelledVolume(source)
    region = volume.label_box.grow(_CONTEXT) & volume.image_box
    digest, total, squares, labelled = hashlib.sha256(), 0.0, 0.0, 0
    pivot = float(volume.image(Box.around(region.start, (1, 1, 1))).item())  # against cancellation
    for box in region.blocks(BLOCK):
        image, labels = volume.image(box), volume.labels(box)
        known = volume.known(box, labels)
        labelled += int(np.count_nonzero(known & (labels != 0)))
        for section, ids, mask in zip(image, labels, known, strict=True):
            centred = section.astype(np.float64) - pivot
            total, squares = total + centred.sum(), squares + np.square(centred).sum()
            # Fixed types, so that the digest follows the values and not how they are stored.
            for array in (section.astype("<f4"), ids.astype("<u8"), np.packbits(mask)):
                digest.update(array.tobytes())
    if not math.isfinite(squares):
        raise UserError(f"{source.image} holds NaN or infinite values. Replace them with numbers.")
    mean = total / region.voxels
    stddev = source.stddev or math.sqrt(max(squares / region.voxels - mean**2, 0))
    if not stddev:
        raise UserError(
            f"Volume {source.name!r}: every voxel of {source.image} in the box is {pivot:g}. "
            "Check the dataset and the box."
        )
    return VolumeStatistics(
        source=source,
        shape=volume.label_box.shape,
        voxel_size=volume.voxel_size,
        # Rounded, so that another machine's order of summing gives the same run.
        mean=float(f"{pivot + mean:.6g}") if source.mean is None else source.mean,
        stddev=source.stddev or float(f"{stddev:.6g}"),
        labelled_voxels=labelled,
        digest=digest.hexdigest(),
    )


class NormalisedVolume(LabelledVolume):
    """A volume as a network sees it."""

    def __init__(self, statistics: VolumeStatistics, volumes_open: int = 1) -> None:
        super().__init__(statistics.source, CACHE_BYTES // volumes_open)
        self.statistics = statistics

    def channels(self, box: Box) -> np.ndarray:
        """float32 (z, y, x, channels)."""
        image = self.image(box).astype(np.float32)
        return ((image - self.statistics.mean) / self.statistics.stddev)[..., None]
