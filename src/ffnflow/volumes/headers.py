"""What the volumes' headers say, and the problems that they reveal."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from ffnflow import layout
from ffnflow.errors import UserError
from ffnflow.geometry import Box, Vec3, VoxelSize, negate, show, vec3
from ffnflow.settings.volumes import Role, VolumeRow, VolumeSource
from ffnflow.volumes.labelled import LabelledVolume
from ffnflow.volumes.references import split_options, split_reference
from ffnflow.volumes.volume import Volume, open_volume


@dataclass(frozen=True)
class Header:
    """Boxes are in the label file's voxels."""

    row: VolumeRow  # as the jobs read it
    given: VolumeRow  # before any staging
    voxel_size: VoxelSize | None
    offset: Vec3
    image_box: Box
    label_box: Box
    image_shape: Vec3
    arrays: Mapping[str, Volume] = field(default_factory=dict)  # those that exist, by key

    @property
    def staged(self) -> dict[str, str]:
        """The arrays to copy, by key."""
        return {key: array.reference for key, array in sorted(self.arrays.items()) if array.is_slow}

    @property
    def is_equalised(self) -> bool:
        is_stored_so = "image" in self.arrays and self.arrays["image"].is_equalised
        return split_options(self.given.image)[1].equalise or is_stored_so

    def files(self, *keys: str) -> list[Path]:
        """The files behind these keys of the row, or behind all of them."""
        found = []
        for key, reference in self.row.references.items():
            if keys and key not in keys:
                continue
            is_as_given = key in self.arrays and not self.arrays[key].is_slow
            found += self.arrays[key].files if is_as_given else [split_reference(reference)[0]]
        return found

    def truth(self) -> VolumeSource:
        """For jobs that read labels alone. With those placed, not even the voxel size matters."""
        unused = ("voxel_size", "mean", "stddev", "membrane", "weights", "foreground")
        source = self.row.source(*unused)
        # Only the image's header is read, so these jobs need not wait for its staging.
        placed = {"offset": self.offset, "box": str(self.image_box.shift(self.offset))}
        return source.model_copy(update={"image": self.given.image, **placed})

    def check_room(self, radius: Vec3, margin: Vec3, run: str, fov: Vec3) -> None:
        if (self.label_box.shrink(radius) & self.image_box.shrink(margin)).voxels:
            return
        needed = vec3(2 * max(pair) + 1 for pair in zip(radius, margin, strict=True))
        # With deltas scaled alike, the room needed is in proportion to the FOV.
        shares = zip(fov, self.label_box.shape, needed, strict=True)
        fitting = [(min(size, max(size * has // needs, 1)) - 1) | 1 for size, has, needs in shares]
        smaller = f", such as {fitting}, with deltas reduced alike" if any(radius) else ""
        raise UserError(
            f"Volume {self.row.name!r} ({show(self.label_box.shape)}) is too small for any centre "
            f"of run {run!r}, which needs {show(needed)} voxels. Use a larger volume or box, or "
            f"a smaller model.fov{smaller}."
        )


def read_header(row: VolumeRow, predicted: Collection[str] = ()) -> Header:
    """`predicted` are the keys whose arrays the workflow has yet to write."""
    if example := example_name(row.image):  # it may not be generated yet
        whole, offset = Box.of_shape(layout.EXAMPLE_SHAPES[example]), row.offset or (0, 0, 0)
        box = (row.box_in(whole.shape) & whole).shift(negate(offset))
        return Header(row, row, row.voxel_size, offset, box, box, whole.shape)
    try:
        arrays = open_arrays(row, predicted)
    except UserError as error:
        raise UserError(f"Volume {row.name!r}: {error}") from None
    given = row.with_references({key: array.reference for key, array in arrays.items()})
    unread = [*predicted, "labels", "offset"] if row.role == "predict" else predicted
    volume = LabelledVolume(given.model_copy(update=dict.fromkeys(unread)))
    if row.skeletons:
        volume.skeletons(row.skeletons)  # to refuse a wrong unit now
    slow = sorted(key for key, array in arrays.items() if array.is_slow)
    staged = given.with_references({key: f"{layout.staged(row.name)}:{key}" for key in slow})
    boxes = volume.image_box, volume.label_box
    return Header(
        staged, given, volume.voxel_size, volume.offset, *boxes, arrays["image"].shape, arrays
    )


def warnings_about(headers: Sequence[Header]) -> Iterator[str]:
    if unknown := [header.row.name for header in headers if header.voxel_size is None]:
        yield (
            f"No voxel size is known for {', '.join(unknown)}, so voxels are taken to be cubic. "
            "If they are not, give `voxel_size: [z, y, x]` in nm."
        )
    sizes = sorted({header.voxel_size for header in headers if header.voxel_size})
    if sizes and not all(map(lambda a, b: math.isclose(a, b, rel_tol=0.1), sizes[0], sizes[-1])):
        yield f"The volumes' voxel sizes differ: {', '.join(map(show, sizes))} nm."
    for header in headers:
        labels = header.arrays.get("labels")
        is_placed = header.row.offset or any(header.offset)
        if labels and labels.shape != header.image_shape and not is_placed:
            yield (
                f"The labels of {header.row.name!r} ({show(labels.shape)}) are placed in the "
                f"corner of its image ({show(header.image_shape)}). If that is meant, give "
                "`offset: 0`."
            )
    yield from _overlaps(headers)


def _overlaps(headers: Sequence[Header]) -> Iterator[str]:
    by_role = [[one for one in headers if one.row.role == role] for role in get_args(Role)]
    arrays = {
        header.row.name: {key: split_reference(to) for key, to in header.given.references.items()}
        for header in headers
    }
    for roles in itertools.combinations(by_role, 2):
        for a, b in itertools.product(*roles):
            key = "labels" if a.row.labels and b.row.labels else "image"
            if arrays[a.row.name][key] != arrays[b.row.name][key]:
                continue
            theirs = b.label_box.shift(a.offset if key == "labels" else b.offset)
            if (shared := a.label_box.shift(a.offset) & theirs).voxels:
                yield (
                    f"The {a.row.role} volume {a.row.name!r} and the {b.row.role} volume "
                    f"{b.row.name!r} overlap in {shared}, so the scores will look better than "
                    "they are."
                )


def example_name(reference: str) -> str | None:
    path = split_reference(reference)[0]
    is_example = path.stem in layout.EXAMPLE_SHAPES and path == layout.example(path.stem)
    return path.stem if is_example else None


def open_arrays(row: VolumeRow, predicted: Iterable[str]) -> dict[str, Volume]:
    """By key. `predicted` are the keys whose arrays the workflow has yet to write."""
    arrays = {}
    for key in row.references.keys() - set(predicted):
        arrays[key] = array = open_volume(reference := row.references[key])
        takes_scale = array.levels or key == "image"
        if row.scale and takes_scale and split_options(reference)[1].scale is None:
            arrays[key] = open_volume(f"{reference}[scale={row.scale}]")
    return arrays
