"""Seeded permutations that need no table, so that each rank can evaluate its own part."""

import math

import numba
import numpy as np

ROUNDS = 6
_AT_ONCE = 512  # enough to fill the vector units, and few enough for the first cache


@numba.njit(cache=True, inline="always", error_model="numpy")
def quick_divmod(number: int, divisor: int) -> tuple[int, int]:
    """Exact below 2⁵⁰. A CPU divides floats many times as fast as 64-bit integers."""
    quotient = int((number + 0.5) / divisor)
    return quotient, number - quotient * divisor


@numba.njit(cache=True)
def permute(indices: np.ndarray, size: int, keys: np.ndarray) -> None:
    """In place, within range(size): a Feistel network on a square that just holds that range."""
    side = int(math.sqrt(size)) + 1
    left, right = np.empty(_AT_ONCE, np.int64), np.empty(_AT_ONCE, np.int64)
    for first in range(0, len(indices), _AT_ONCE):
        part = indices[first : first + _AT_ONCE]
        _permute_square(part, side, keys, left, right)
        for i in range(len(part)):
            while part[i] >= size:  # walk on along the cycle
                _permute_square(part[i : i + 1], side, keys, left, right)


@numba.njit(cache=True, error_model="numpy")
def _permute_square(
    indices: np.ndarray, side: int, keys: np.ndarray, left: np.ndarray, right: np.ndarray
) -> None:
    for i in range(len(indices)):
        left[i], right[i] = quick_divmod(indices[i], side)
    for key in keys:
        for i in range(len(indices)):
            mixed = (np.uint64(right[i]) ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
            moved = left[i] + np.int64((mixed >> np.uint64(32)) * np.uint64(side) >> np.uint64(32))
            left[i] = moved - side if moved >= side else moved
        left, right = right, left
    for i in range(len(indices)):
        indices[i] = left[i] * side + right[i]
