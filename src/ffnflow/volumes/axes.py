"""Brings a stored array to z,y,x: orders its axes, and makes one channel of several."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ffnflow.errors import UserError
from ffnflow.geometry import Box
from ffnflow.volumes.formats.stored import Read, Stored
from ffnflow.volumes.preparation import sample_of

_MOST_COLOURS = 4  # with alpha
_MOST_CHANNELS = 32
_SEARCHED_AT_ONCE = (1, 4096, 4096)


def as_zyx(stored: Stored, channel: int | None, reference: str) -> Stored:
    shape, axes = stored.shape, stored.axes or _unnamed_axes(stored, reference)
    others = [i for i, axis in enumerate(axes[: len(shape)]) if axis not in "zyx" and shape[i] > 1]
    if len(axes) != len(shape) or 0 in shape or len(others) > 1:
        raise UserError(f"{reference} has the shape {shape}, but a volume is z,y,x.")
    channels = shape[others[0]] if others else 1
    if (channel or 0) >= channels:
        raise UserError(f"{reference}: an array of shape {shape} has no such z,y,x channel.")
    is_our_labels = "image_origin" in stored.attributes and len(shape) == 3
    if stored.dtype.kind == "b" or (is_our_labels and stored.dtype.kind == "u"):
        stored = replace(stored, holds_ids=True)
    if axes == "zyx":
        return stored
    sizes = tuple(shape[axes.index(axis)] if axis in axes else 1 for axis in "zyx")
    if channel is not None or channels == 1:
        read = _reader(stored, axes, slice(channel or 0, (channel or 0) + 1))
        return replace(stored, shape=sizes, read_slices=lambda at: read(at)[0])

    def refusal() -> UserError:
        return UserError(
            f"{reference} has the shape {shape}, but a volume is z,y,x. If an axis holds channels "
            f"that differ, choose one, as in {reference}[0]"
        )

    if channels not in (3, 4) or stored.dtype.kind != "u":
        raise refusal()
    colours = replace(stored, shape=sizes, read_slices=_reader(stored, axes, slice(0, 3)))
    if stored.is_rgb and stored.dtype == np.uint8 and _is_coloured(colours):
        return _as_ids(colours, reference)
    return _as_grey(colours, refusal)


def _unnamed_axes(stored: Stored, reference: str) -> str:
    """Of four axes, the shorter outer one holds the channels."""
    if len(stored.shape) != 4:
        return {2: "yx", 3: "zyx"}.get(len(stored.shape), "")
    first, *middle, last = stored.shape
    is_ours = "image_origin" in stored.attributes
    if is_ours or last <= max(first, _MOST_COLOURS):
        return "zyxc"
    if last <= _MOST_CHANNELS and 2 * last < min(middle):
        raise UserError(
            f"{reference} has the shape {stored.shape}, so its channels could come first or last. "
            'Give it the attribute `axis_names`, such as ["z", "y", "x", "c"].'
        )
    return "czyx"


def _reader(stored: Stored, axes: str, channels: slice) -> Read:
    """Reads a z,y,x box of these channels as c,z,y,x."""
    spatial = [axes.index(axis) for axis in "zyx" if axis in axes]
    order = [*(i for i in range(len(axes)) if i not in spatial), *spatial]
    unless_spatial = [channels if size > 1 else slice(0, 1) for size in stored.shape]

    def read(at: tuple[slice, ...]) -> np.ndarray:
        cuts = dict(zip("zyx", at, strict=True))
        array = stored.read_slices(tuple(map(cuts.get, axes, unless_spatial))).transpose(order)
        return np.ascontiguousarray(array.reshape(-1, *(cut.stop - cut.start for cut in at)))

    return read


def _is_coloured(colours: Stored) -> bool:
    """Judged by the first part that shows anything, since labels may be sparse."""
    everywhere = (box.slices for box in Box.of_shape(colours.shape).blocks(_SEARCHED_AT_ONCE))
    for at in itertools.chain([sample_of(colours.shape)], everywhere):
        part = colours.read_slices(at)
        if part.min() < part.max():
            return bool((part != part[0]).any())
    return False


def _as_ids(colours: Stored, reference: str) -> Stored:
    """The id is R·65536 + G·256 + B, as VAST exports it."""

    def read(at: tuple[slice, ...]) -> np.ndarray:
        red, green, blue = colours.read_slices(at).astype(np.uint32)
        return red * 65536 + green * 256 + blue

    refusal = (
        f"{reference} is in colour, which is read as ids, but an image is grey. Check that image "
        f"and labels are not swapped, or choose one channel, as in {reference}[0]"
    )
    dtype = np.dtype(np.uint32)
    return replace(colours, dtype=dtype, read_slices=read, holds_ids=True, why_no_image=refusal)


def _as_grey(colours: Stored, refusal: Callable[[], UserError]) -> Stored:
    def read(at: tuple[slice, ...]) -> np.ndarray:
        channels = colours.read_slices(at)
        if (channels != channels[0]).any():
            raise refusal()
        return channels[0].copy()

    read(sample_of(colours.shape))  # to refuse colours now
    return replace(colours, read_slices=read)
