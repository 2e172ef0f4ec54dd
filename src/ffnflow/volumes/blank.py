"""Blank space: the margins, gaps and lost tiles of a stack, whatever grey value fills them.

A pixel is blank if it lies in a square of one value. Noise keeps tissue from holding any. The
square may overhang one edge of the image, so that a margin is found however thin it is.
"""

from collections.abc import Callable

import numpy as np

from ffnflow.geometry import Box

SIDE = 24  # of the square, in pixels


def blank_in(read: Callable[[Box], np.ndarray], whole: Box, box: Box) -> np.ndarray:
    """Which voxels of `box` are blank. It lies in `whole`, all of which `read` can read."""
    wanted = box.grow((0, SIDE - 1, SIDE - 1))
    found = wanted & whole
    image = read(found)
    if not (_runs(image, 1).any() or _runs(image, 2).any()):
        return np.zeros(box.shape, bool)
    before, after = np.subtract(found.start, wanted.start), np.subtract(wanted.stop, found.stop)
    image = np.pad(image, np.column_stack([before, after]), "edge")
    # Each square, by its first pixel: its rows are uniform, and so is its first column.
    squares = _all_of(_runs(image, 2), 1, SIDE)
    squares &= _runs(image, 1)[:, :, : squares.shape[2]]
    y, x = (np.arange(squares.shape[axis]) + wanted.start[axis] for axis in (1, 2))
    leaves_y = (y < whole.start[1]) | (y + SIDE > whole.stop[1])
    leaves_x = (x < whole.start[2]) | (x + SIDE > whole.stop[2])
    squares[:, np.outer(leaves_y, leaves_x)] = False  # every corner pixel would fill such a one
    return ~_all_of(_all_of(~squares, 1, SIDE), 2, SIDE)


def steps_to_tissue(blank: np.ndarray) -> np.ndarray:
    """For voxels in a gap of one or two sections, the step along z to the nearest tissue. Else 0.

    `blank` has two more sections at either end than the result.
    """
    two_before, before, here, after, two_after = (blank[i : len(blank) - 4 + i] for i in range(5))
    is_first = here & ~before & ~(after & two_after)
    is_second = here & before & ~two_before & ~after
    return is_second.astype(np.int8) - is_first


def _runs(image: np.ndarray, axis: int) -> np.ndarray:
    """Where a line of SIDE equal pixels starts."""
    lines = np.moveaxis(image, axis, 0)
    return _all_of(np.moveaxis(lines[1:] == lines[:-1], 0, axis), axis, SIDE - 1)


def _all_of(flags: np.ndarray, axis: int, count: int) -> np.ndarray:
    """Whether `count` flags in a row are set, by the first of them. Each turn doubles the row."""
    flags, length = np.moveaxis(flags, axis, 0), 1
    while length < count:
        step = min(length, count - length)
        flags, length = flags[step:] & flags[: max(len(flags) - step, 0)], length + step
    return np.moveaxis(flags, 0, axis)
