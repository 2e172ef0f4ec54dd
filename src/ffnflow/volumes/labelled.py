"""An image with its labels and exclusions, placed in one frame: the label file's own voxels."""

from collections.abc import Iterable

import numpy as np

from ffnflow.errors import UserError
from ffnflow.geometry import Box, Vec3, VoxelSize, negate, show, vec3
from ffnflow.settings.volumes import SkeletonSource, VolumeSource
from ffnflow.volumes.skeletons import Frame, Skeletons, read_skeletons
from ffnflow.volumes.volume import (
    DEFAULT_CACHE_BYTES,
    Volume,
    open_volume,
    read_indexed,
    read_mirrored,
    read_padded,
)

_PLACE_LABELS = "To place the labels inside the image, give `offset: [z, y, x]` in voxels."


def has_id(labels: np.ndarray, ids: Iterable[int]) -> np.ndarray:
    """Like np.isin, which would compare ids of mixed sign or size as floats."""
    limits = np.iinfo(labels.dtype)
    possible = [i for i in ids if limits.min <= i <= limits.max]
    return np.isin(labels, np.array(possible, labels.dtype))


def check_labels(labels: Volume) -> Volume:
    return labels if labels.dtype.kind in "iu" else labels.as_integers()


def checked_box(source: VolumeSource, image: Volume) -> Box:
    box = source.box_in(image.shape)
    if not box.voxels or not image.box.covers(box):
        raise UserError(
            f"the box {source.box!r} is empty or leaves the image {source.image}. "
            f"Choose a z,y,x range inside {image.box}."
        )
    return box


class LabelledVolume:
    """A volume's arrays. Opening reads only their headers, and checks that they fit together."""

    def __init__(self, source: VolumeSource, cache_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self.source = source
        try:
            self._open(cache_bytes // len(source.references))
        except UserError as error:
            raise UserError(f"Volume {source.name!r}: {error}") from None

    def _open(self, cache_bytes: int) -> None:
        source = self.source
        self._image = open_volume(source.image, cache_bytes).as_image()
        self._labels = self._image.blank()  # with skeletons alone, or no truth at all
        if source.labels:
            self._labels = check_labels(open_volume(source.labels, cache_bytes))
        self.voxel_size = source.voxel_size or self._image.voxel_size or self._labels.voxel_size
        self.offset = source.offset or self._stated_offset()
        if not self._image.box.covers(self._labels.box.shift(self.offset)):
            raise UserError(
                f"at offset {list(self.offset)}, the labels {source.labels} "
                f"({show(self._labels.shape)}) stick out of the image {source.image} "
                f"({show(self._image.shape)}). The offset is z,y,x in the image's voxels."
            )
        box = checked_box(source, self._image)
        self.image_box = box.shift(negate(self.offset))
        self.label_box = self.image_box & self._labels.box
        if not self.label_box.voxels:
            labelled = self._labels.box.shift(self.offset)
            raise UserError(f"the box {source.box!r} misses the labels, which lie at {labelled}.")

        def open_beside(reference: str) -> Volume:
            volume, covered = open_volume(reference, cache_bytes).in_frame_of(self._image)
            if not covered.covers(box):
                raise UserError(f"{reference} was predicted for {covered}, not for all of {box}.")
            return volume

        def open_like_labels(key: str) -> Volume | None:
            given = getattr(source, key)
            volume = open_volume(given, cache_bytes) if given else None
            if volume and volume.shape != self._labels.shape:
                raise UserError(
                    f"{key} {given} is {show(volume.shape)}; it must be "
                    f"{show(self._labels.shape)}, like the labels {source.labels}."
                )
            return volume

        self._weights, self._foreground = map(open_like_labels, ("weights", "foreground"))
        self._channels = [self._image]
        if source.membrane:
            membrane = open_beside(source.membrane.path)
            self._channels.append(membrane)
            if membrane.shape != self._image.shape:
                raise UserError(
                    f"the membrane map {membrane.reference} is {show(membrane.shape)}; it must "
                    f"be {show(self._image.shape)}, like the image."
                )
        self._exclude = open_beside(source.exclude.path) if source.exclude else None
        if self._exclude:
            self._exclude_shift, self._exclude_scale = self._place_exclude(self._exclude)

    @property
    def image_volume(self) -> Volume:
        """The image, in its own frame."""
        return self._image

    def _stated_offset(self) -> Vec3:
        image, labels = self._image, self._labels
        ours, theirs = image.voxel_size, labels.voxel_size
        if ours and theirs and not np.allclose(ours, theirs, rtol=1e-3):
            raise UserError(
                f"the voxels of {image.reference} measure {show(ours)} nm, and those of "
                f"{labels.reference} {show(theirs)} nm. Use one scale, or if an attribute is "
                "wrong, give `offset: [0, 0, 0]` to align them voxel by voxel."
            )
        if labels.offset_nm is None or (image.offset_nm is None and labels.shape == image.shape):
            if labels.shape != image.shape:
                swapped = sorted(labels.shape) == sorted(image.shape)
                raise UserError(
                    f"the image {image.reference} is {show(image.shape)}, but the labels "
                    f"{labels.reference} are {show(labels.shape)}. "
                    + ("The axes look swapped: save both as z,y,x." if swapped else _PLACE_LABELS)
                )
            return 0, 0, 0
        offset_nm = np.subtract(labels.offset_nm, image.offset_nm or 0)
        if offset_nm.any() and self.voxel_size is None:
            raise UserError(f"{labels.reference} has an offset in nm; give `voxel_size` too.")
        size: VoxelSize = image.voxel_size or self.voxel_size or (1, 1, 1)
        voxels = offset_nm / size
        if not np.allclose(voxels, voxels.round(), rtol=0, atol=1e-3):
            raise UserError(
                f"the offset of {labels.reference}, {offset_nm.tolist()} nm, is no whole number "
                f"of {show(size)} nm voxels. {_PLACE_LABELS}"
            )
        return vec3(voxels.round())

    def _place_exclude(self, exclude: Volume) -> tuple[Vec3, Vec3]:
        """The shift and scale with which position p has the exclude voxel (p + shift) // scale."""
        stated = None
        if exclude.voxel_size and self._image.voxel_size and exclude.shape != self._image.shape:
            stated = np.divide(exclude.voxel_size, self._image.voxel_size)
        fits = []
        for covered, shift in ((self._image, self.offset), (self._labels, (0, 0, 0))):
            ratio = np.divide(covered.shape, exclude.shape) if stated is None else stated
            scale = np.maximum(ratio.round(), 1)
            if (abs(covered.shape / scale - exclude.shape) < 1).all():  # rounded up or down
                fits.append((shift, vec3(scale)))
        if not fits:
            raise UserError(
                f"exclude {exclude.reference} is {show(exclude.shape)}. It must cover the image "
                f"({show(self._image.shape)}) or the labels ({show(self._labels.shape)}), at "
                "their scale or at a whole multiple of their voxel size."
            )
        return min(fits, key=lambda fit: np.prod(fit[1]))

    def skeletons(self, source: SkeletonSource) -> Skeletons:
        """Read skeletons, in voxels from the corner of `label_box`."""
        frame = Frame(self._image.box, self.voxel_size, self._image.offset_nm)
        try:
            return read_skeletons(source, frame, self.label_box.shift(self.offset))
        except UserError as error:
            raise UserError(f"Volume {self.source.name!r}: {error}") from None

    def bounding_boxes(self) -> list[Box]:
        return [box & self.label_box for box in self._labels.bounding_boxes()]

    def image(self, box: Box, channel: int = 0) -> np.ndarray:
        """Read the image, or with channel 1 the membrane map."""
        assert self.image_box.covers(box), f"{box} leaves the volume's box"
        return self._channels[channel].read(box.shift(self.offset))

    def padded_image(self, box: Box, channel: int = 0, mirrored: bool = True) -> np.ndarray:
        """Read the image, continued beyond `image_box` by its mirror image or by 0."""
        volume, bounds = self._channels[channel], self.image_box.shift(self.offset)
        if mirrored:
            return read_mirrored(volume.read, bounds, box.shift(self.offset))
        return read_padded(volume, box.shift(self.offset), bounds)

    def foreground(self, box: Box) -> np.ndarray:
        return read_padded(self._foreground or self._labels, box, self.label_box) != 0

    def labels(self, box: Box) -> np.ndarray:
        """Read the labels, with 0 outside `label_box`."""
        return read_padded(self._labels, box, self.label_box)

    def excluded(self, box: Box) -> np.ndarray:
        exclude, ids = self._exclude, self.source.exclude.ids if self.source.exclude else ()
        if exclude is None:
            return np.zeros(box.shape, bool)

        def read(coarse: Box) -> np.ndarray:
            return np.isin(exclude.read(coarse), ids) if ids else exclude.read(coarse) != 0

        fine = box.shift(self._exclude_shift)
        places = map(np.arange, fine.start, fine.stop)
        axes = zip(places, self._exclude_scale, exclude.shape, strict=True)
        return read_indexed(read, [np.clip(at // scale, 0, size - 1) for at, scale, size in axes])

    def known(self, box: Box, labels: np.ndarray) -> np.ndarray:
        """Where the truth counts, given the labels already read for this box."""
        known = np.zeros(box.shape, bool)
        known[(box & self.label_box).slices_in(box)] = True
        if self.source.ignore_ids:
            known &= ~has_id(labels, self.source.ignore_ids)
        if self._exclude:
            known &= ~self.excluded(box)
        return known

    def weights(self, box: Box, known: np.ndarray) -> np.ndarray:
        """The loss's weights as float32, with 0 where the truth is not `known`."""
        if self._weights is None:
            return known.astype(np.float32)
        weights = read_padded(self._weights, box, self.label_box).astype(np.float32)
        wrong = known & ~(np.isfinite(weights) & (weights >= 0))
        if wrong.any():
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            raise UserError(
                f"{self._weights.reference} holds {weights[at]:g} at z,y,x "
                f"{np.add(at, box.start).tolist()}. A weight must be a finite number, 0 or more."
            )
        return np.where(known, weights, np.float32(0))
