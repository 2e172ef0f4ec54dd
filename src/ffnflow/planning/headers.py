"""What the volumes' headers say, and the problems that they reveal."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ffnflow import layout
from ffnflow.errors import UserError
from ffnflow.geometry import Box, Vec3, VoxelSize, negate, show, vec3
from ffnflow.io.labelled import LabelledVolume, checked_box
from ffnflow.io.volumes import open_volume, split_reference
from ffnflow.settings.volumes import VolumeRow, VolumeSource


@dataclass(frozen=True)
class Header:
    """Boxes are in the label file's voxels."""

    row: VolumeRow
    voxel_size: VoxelSize | None
    offset: Vec3
    image_box: Box
    label_box: Box

    def files(self, *keys: str) -> list[Path]:
        """The files behind these keys of the row, or behind all of them."""
        references = self.row.references
        chosen = [references[key] for key in keys or references if key in references]
        return sorted({split_reference(reference)[0] for reference in chosen})

    def truth(self) -> VolumeSource:
        """For jobs that read labels alone. With those placed, not even the voxel size matters."""
        source = self.row.source(
            "voxel_size", "mean", "stddev", "membrane", "weights", "foreground"
        )
        return source.model_copy(update={"offset": self.offset})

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


def example_name(path: Path) -> str | None:
    return (
        path.stem
        if path.stem in layout.EXAMPLE_SHAPES and path == layout.example(path.stem)
        else None
    )


def read_header(row: VolumeRow, predicted: Iterable[str] = ()) -> Header:
    """`predicted` are the keys whose arrays the workflow has yet to write."""
    if example := example_name(split_reference(row.image)[0]):  # it may not be generated yet
        whole, offset = Box.of_shape(layout.EXAMPLE_SHAPES[example]), row.offset or (0, 0, 0)
        box = (row.box_in(whole.shape) & whole).shift(negate(offset))
        return Header(row, row.voxel_size, offset, box, box)
    if row.role == "predict":
        try:
            image = open_volume(row.image)
            box = checked_box(row, image)
        except UserError as error:
            raise UserError(f"Volume {row.name!r}: {error}") from None
        return Header(row, row.voxel_size or image.voxel_size, (0, 0, 0), box, box)
    volume = LabelledVolume(row.model_copy(update=dict.fromkeys(predicted)))
    if row.skeletons:
        volume.skeletons(row.skeletons)  # to refuse a wrong unit now
    return Header(row, volume.voxel_size, volume.offset, volume.image_box, volume.label_box)


def warnings_about(headers: Sequence[Header]) -> Iterator[str]:
    if unknown := [header.row.name for header in headers if header.voxel_size is None]:
        yield (
            f"No voxel size is known for {', '.join(unknown)}, so voxels are taken to be cubic. "
            "If they are not, give `voxel_size: [z, y, x]` in nm."
        )
    sizes = sorted({header.voxel_size for header in headers if header.voxel_size})
    if sizes and not all(map(lambda a, b: math.isclose(a, b, rel_tol=0.1), sizes[0], sizes[-1])):
        yield f"The volumes' voxel sizes differ: {', '.join(map(show, sizes))} nm."
    for a, b in itertools.combinations(headers, 2):
        key = "labels" if a.row.labels and b.row.labels else "image"
        ours, theirs = (
            one.label_box.shift((0, 0, 0) if key == "labels" else one.offset) for one in (a, b)
        )
        if a.row.role == b.row.role or not (shared := ours & theirs).voxels:
            continue
        if split_reference(a.row.references[key]) == split_reference(b.row.references[key]):
            where = shared.shift(a.offset) if key == "labels" else shared
            yield (
                f"The {a.row.role} volume {a.row.name!r} and the {b.row.role} volume "
                f"{b.row.name!r} overlap in {where}, so "
                "the scores will look better than they are."
            )
