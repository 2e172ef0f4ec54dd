"""Where one volume lies in another."""

from dataclasses import replace

import numpy as np

from ffnflow.errors import UserError
from ffnflow.geometry import Box, Vec3, VoxelSize, negate, show, subtract, vec3
from ffnflow.volumes.volume import Volume, read_padded

SLACK = 0.01  # voxels by which rounding in a header may move an offset


def are_equal_sizes(a: VoxelSize, b: VoxelSize) -> bool:
    """Within 0.1%, because ImageJ stores 6 nm as 6.00002."""
    return bool(np.allclose(a, b, rtol=1e-3, atol=0))


def voxels_between(origin_nm: VoxelSize, corner_nm: VoxelSize, size: VoxelSize) -> Vec3:
    """From one corner to another, to the nearest voxel.

    Half a voxel remains if one file gave a corner where its format expects a centre. That file's
    corner then reads half a voxel too low, and off the grid of whole voxels, so it is moved up.
    """
    origin, corner = np.divide(origin_nm, size), np.divide(corner_nm, size)
    apart = corner - origin
    is_tie = abs(apart % 1 - 0.5) < SLACK
    on_the_grid = np.floor(corner + 0.5 + SLACK) - np.floor(origin + 0.5 + SLACK)
    return vec3(np.where(is_tie, on_the_grid, apart.round()))


def origin_in(volume: Volume, frame: Volume) -> Vec3 | None:
    """Where one of our own results starts, if `frame` is like its image or a result of that."""
    if "image_shape" not in volume.attributes:
        return None
    image_shape, origin = (vec3(volume.attributes[key]) for key in ("image_shape", "image_origin"))
    if np.array_equal(image_shape, frame.attributes.get("image_shape", ())):
        return subtract(origin, vec3(frame.attributes["image_origin"]))
    return origin if image_shape == frame.shape else None


def start_in(volume: Volume, frame: Volume, voxel_size: VoxelSize | None) -> Vec3 | None:
    """Where `volume` starts in the voxels of `frame`. None if their headers do not tell.

    `voxel_size` stands in where neither states one.
    """
    ours, theirs, origin = volume.voxel_size, frame.voxel_size, origin_in(volume, frame)
    # Our results state the size that the user gave, which may correct that of the image.
    if ours and theirs and origin is None and not are_equal_sizes(ours, theirs):
        raise UserError(
            f"The voxels of {frame.reference} measure {show(theirs)} nm, and those of "
            f"{volume.reference} {show(ours)} nm. Use one scale, or correct the attribute."
        )
    has_same_shape = volume.shape == frame.shape
    if origin is not None and _is_of_unplaced_image(volume):
        return origin
    if volume.offset_nm is None or frame.offset_nm is None:
        if origin is not None:
            return origin
        if has_same_shape:
            return 0, 0, 0
        smaller = volume if volume.box.voxels <= frame.box.voxels else frame
        if smaller.offset_nm is None:
            return None
    corner_nm, origin_nm = volume.offset_nm or (0, 0, 0), frame.offset_nm or (0, 0, 0)
    if corner_nm == origin_nm:
        return 0, 0, 0
    size = ours or theirs or voxel_size
    if size is None:
        raise UserError(
            f"{volume.reference} starts at {list(corner_nm)} nm and {frame.reference} at "
            f"{list(origin_nm)} nm, but neither states its `resolution`. Give the voxel size."
        )
    if has_same_shape and is_within_half_a_voxel(origin_nm, corner_nm, size):
        return 0, 0, 0
    return voxels_between(origin_nm, corner_nm, size)


def _is_of_unplaced_image(result: Volume) -> bool:
    """Our results always state an offset. Where their image did not, it tells nothing new."""
    corner_nm = np.multiply(result.attributes["image_origin"], result.voxel_size or 0)
    return bool(np.allclose(result.offset_nm or 0, corner_nm))


def is_within_half_a_voxel(a_nm: VoxelSize, b_nm: VoxelSize, size: VoxelSize) -> bool:
    return bool((abs(np.subtract(a_nm, b_nm) / size) <= 0.5 + SLACK).all())


def moved_into(volume: Volume, frame: Volume, start: Vec3) -> Volume:
    """The volume in the voxels of `frame`, with 0 where it does not reach."""
    if volume.box.shift(start) == frame.box:
        return volume

    def read(at: tuple[slice, ...]) -> np.ndarray:
        return read_padded(volume, Box.of_slices(at).shift(negate(start)), volume.box)

    return replace(volume, shape=frame.shape, read_slices=read)
