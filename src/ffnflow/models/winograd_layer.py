"""A 3×3×3 convolution by Winograd's F(3, 3): 125 products for 27 voxels, in place of 729.

Volumes are float32 (z, y, x, features), with a border of zeros. One row of tiles is transformed,
multiplied and transformed back at a time, so that it stays in the cache beside the kernel.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ffnflow.geometry import Vec3
from ffnflow.models.vectors import LANES, compiled, inlined, load, splat, store, where_positive

# The kernel's polynomial at 0, 1, −1, 2 and ∞, with the transforms' denominators.
_KERNEL_TRANSFORM = np.array([[3, 0, 0], [-3, -3, -3], [-1, 1, -1], [1, 2, 4], [0, 0, 6]]) / 6
_BLOCK = 6  # rows of a product that are summed at once, in twelve registers

Array = np.ndarray
Vectors = tuple[Any, ...]


def zeros(*shape: int) -> Array:
    """float32, starting on a cache line. A vector that straddles two takes twice as long."""
    size = math.prod(shape)
    spare = np.zeros(size + 16, np.float32)
    return spare[-spare.ctypes.data % 64 // 4 :][:size].reshape(shape)


def bordered(shape: Vec3, features: int) -> Array:
    """Whole tiles, and one voxel around them. The data starts at 1, 1, 1."""
    return zeros(*(size + -size % 3 + 2 for size in shape), features)


def transformed(kernel: Array) -> Array:
    """(5, 5, 5, features, features). The first layer's missing inputs have no weight."""
    inputs, features = kernel.shape[3:]
    kernel = np.pad(kernel, [(0, 0)] * 3 + [(0, features - inputs), (0, 0)])
    spread = np.einsum("az,by,cx,zyxio->abcio", *[_KERNEL_TRANSFORM] * 3, kernel, optimize=True)
    return np.add(0, spread, out=zeros(*spread.shape))


class Scratch(NamedTuple):
    plane: Array  # 5 × 5 vectors
    row: Array  # a row of tiles, transformed in z and y
    tiles: Array  # for one z and y of that, transformed in x too
    products: Array

    @classmethod
    def of(cls, volume: Array) -> "Scratch":
        width, features = volume.shape[2:]
        tiles = (5, width // 3 + -(width // 3) % _BLOCK, features)
        return cls(zeros(5, 5, LANES), zeros(5, 5, width, features), zeros(*tiles), zeros(*tiles))


@inlined
def _five(starts: Array) -> Vectors:
    return load(starts, 0), load(starts, 1), load(starts, 2), load(starts, 3), load(starts, 4)


@inlined
def _put(starts: Array, vectors: Vectors) -> None:
    for i in range(len(vectors)):
        store(starts, i, vectors[i])


@inlined
def _spread(five: Vectors) -> Vectors:
    a, b, c, d, e = five
    two, odd = splat(2), d - b
    return two * (a - c) + odd, odd - b - c, odd + splat(3) * (b - c), odd, e - c - two * odd


@inlined
def _gather(five: Vectors) -> Vectors:
    a, b, c, d, e = five
    return a + b + c + d, b - c + splat(2) * d, b + c + splat(4) * d + e


@inlined
def _leaky(five: Vectors, slope: Any) -> Vectors:
    a, b, c, d, e = five
    return (
        where_positive(a, a, slope * a),
        where_positive(b, b, slope * b),
        where_positive(c, c, slope * c),
        where_positive(d, d, slope * d),
        where_positive(e, e, slope * e),
    )


@inlined
def _multiply(left: Array, right: Array, out: Array) -> None:
    """BLAS would spend half of so small a product on packing."""
    for top in range(0, len(left), _BLOCK):
        for column in range(0, right.shape[1], LANES):
            a = b = c = d = e = f = splat(0)
            for k in range(len(right)):
                weights = load(right[:, column], k)
                a = a + splat(left[top, k]) * weights
                b = b + splat(left[top + 1, k]) * weights
                c = c + splat(left[top + 2, k]) * weights
                d = d + splat(left[top + 3, k]) * weights
                e = e + splat(left[top + 4, k]) * weights
                f = f + splat(left[top + 5, k]) * weights
            _put(out[top:, column], (a, b, c, d, e, f))


@compiled
def _spread_row(source: Array, z: int, y: int, slope: float, plane: Array, row: Array) -> None:
    for x in range(source.shape[2]):
        for lane in range(0, source.shape[3], LANES):
            for j in range(5):
                given = _five(source[z:, y + j, x, lane])
                _put(plane[:, j, 0], _spread(_leaky(given, splat(slope))))
            for i in range(5):
                _put(row[i, :, x, lane], _spread(_five(plane[i, :, 0])))


@compiled
def _multiply_row(kernel: Array, row: Array, tiles: Array, products: Array) -> None:
    count, features = row.shape[2] // 3, row.shape[3]
    for i, j in np.ndindex(5, 5):
        for lane in range(0, features, LANES):
            for tile in range(count):
                _put(tiles[:, tile, lane], _spread(_five(row[i, j, 3 * tile :, lane])))
        for k in range(5):
            _multiply(tiles[k], kernel[i, j, k], products[k])
        for lane in range(0, features, LANES):
            for tile in range(count):
                _put(row[i, j, 3 * tile :, lane], _gather(_five(products[:, tile, lane])))


@compiled
def _gather_row(row: Array, plane: Array, bias: Array, adds: bool, out: Array) -> None:
    for x in range(out.shape[2]):
        for lane in range(0, out.shape[3], LANES):
            for i in range(5):
                _put(plane[i, :, 0], _gather(_five(row[i, :, x, lane])))
            for j in range(out.shape[1]):
                three, column = _gather(_five(plane[:, j, 0])), out[:, j, x, lane]
                for i in range(3):
                    if i < len(column):
                        value = three[i] + load(bias, lane)
                        store(column, i, value + load(column, i) if adds else value)


@compiled
def convolve(
    source: Array,
    slope: float,
    kernel: Array,
    bias: Array,
    inside: Array,
    adds: bool,
    slabs: Array,
    scratch: Scratch,
) -> None:
    """Sets or adds to `inside`, a volume without its border, in these slabs of three sections.

    `slope` is that of a leaky ReLU on the source.
    """
    plane, row, tiles, products = scratch
    for z in slabs:
        for y in range(0, inside.shape[1], 3):
            _spread_row(source, z, y, slope, plane, row)
            _multiply_row(kernel, row, tiles, products)
            _gather_row(row, plane, bias, adds, inside[z : z + 3, y : y + 3])
