"""Bytes that one rank of a job needs for its input. Labels are taken to be 64-bit."""

import math
from collections.abc import Sequence

from ffnflow.geometry import Box, Vec3
from ffnflow.io import partitions, statistics
from ffnflow.planning.headers import Header


def _in_block(header: Header, block: Vec3) -> int:
    return math.prod(map(min, header.label_box.shape, block))


def for_statistics(header: Header) -> int:
    return 24 * _in_block(header, statistics.BLOCK)  # this block and the last one, with masks


def for_partitions(header: Header, radius: Vec3) -> int:
    block = Box.of_shape(partitions.BLOCK).grow(radius).shape
    object_table = header.label_box.voxels // 100  # 100 bytes an object of 10,000 voxels
    return 24 * _in_block(header, block) + object_table


def for_coordinates(headers: Sequence[Header], classes: int, cap: int | None, ranks: int) -> int:
    """At worst, one class holds all voxels and the others are repeated to match."""
    voxels = sum(header.label_box.voxels for header in headers)
    return 8 * classes * min(voxels, cap or voxels) // ranks + voxels // 250


def for_examples(headers: Sequence[Header]) -> int:
    return min(10 * sum(header.label_box.voxels for header in headers), statistics.CACHE_BYTES)
