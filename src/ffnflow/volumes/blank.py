"""Where an image shows nothing: missing chunks, lost sections and the margins of aligned stacks."""

import numpy as np

SIDE = 24  # pixels; tissue is noisy, and the saturated specks of real images are smaller


def find_blank(image: np.ndarray) -> np.ndarray:
    """Which voxels of a z,y,x image lie in a square of one grey value, within their section."""
    like_next = image[:, :, 1:] == image[:, :, :-1]
    if min(image.shape[1:]) < SIDE or np.count_nonzero(like_next) < SIDE * (SIDE - 1):
        return np.zeros(image.shape, bool)
    even_rows = _all_of_next(like_next, SIDE - 1, axis=2)
    like_row_below = (image[:, 1:] == image[:, :-1])[:, :, : even_rows.shape[2]]
    corners = _all_of_next(even_rows, SIDE, axis=1) & _all_of_next(like_row_below, SIDE - 1, axis=1)
    if not corners.any():
        return np.zeros(image.shape, bool)
    no_corner = ~np.pad(corners, [(0, 0), (SIDE - 1, SIDE - 1), (SIDE - 1, SIDE - 1)])
    return ~_all_of_next(_all_of_next(no_corner, SIDE, axis=1), SIDE, axis=2)


def _all_of_next(mask: np.ndarray, count: int, axis: int) -> np.ndarray:
    """Whether `count` entries are true from each place on. The axis gets `count` − 1 shorter."""
    mask, covered = mask.swapaxes(0, axis), 1
    while covered < count:
        step = min(covered, count - covered)
        mask, covered = mask[:-step] & mask[step:], covered + step
    return mask.swapaxes(0, axis)
