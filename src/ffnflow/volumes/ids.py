"""Ids take all 64 bits, and a float holds only 53 of them."""

from collections.abc import Iterable

import numpy as np

# CREMI and Paintera write these where nothing is labelled.
RESERVED_IDS = (2**64 - 3, 2**64 - 2, 2**64 - 1)


def has_id(values: np.ndarray, ids: Iterable[int]) -> np.ndarray:
    """Like np.isin, which would compare ids of mixed sign or size as floats."""
    if values.dtype.kind == "f":
        largest = float(np.finfo(values.dtype).max)
        possible = [i for i in ids if abs(i) <= largest and int(values.dtype.type(i)) == i]
    else:
        limits = np.iinfo(values.dtype)
        possible = [i for i in ids if limits.min <= i <= limits.max]
    return np.isin(values, np.array(possible, values.dtype))


def is_reserved(labels: np.ndarray) -> np.ndarray:
    """Where the id says "unknown". Java has no unsigned type, so int64 has the same bits."""
    if labels.itemsize < 8:
        return np.zeros(labels.shape, bool)
    return labels.view(np.uint64) >= min(RESERVED_IDS)


def without_reserved(labels: np.ndarray) -> np.ndarray:
    """The labels, with 0 in place of the reserved ids."""
    reserved = is_reserved(labels)
    return np.where(reserved, 0, labels) if reserved.any() else labels
