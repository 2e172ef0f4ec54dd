"""What to ask a person: the merges, made or not, on which most of the segmentation's error rests.

A question's stake is the variation of information that a wrong decision costs, times the chance
that it is wrong. That chance is read from the merge's score.
"""

import numba
import numpy as np
from scipy.special import xlogy

from ffnflow.segmentation.contacts import pair_keys
from ffnflow.volumes.edits.linking import as_pairs, root_of
from ffnflow.volumes.edits.log import Edit

_LEAST_STAKE = 300  # bits times voxels, as of a toss-up between two pieces of 300 voxels


class Questions:
    """A question is a row of `merges`. `sizes` are the fragments' voxels."""

    def __init__(
        self, merges: np.ndarray, scores: np.ndarray, threshold: float, sizes: np.ndarray
    ) -> None:
        self._merges, self._sizes, self._is_made = merges, sizes, scores > threshold
        self._doubts = np.where(self._is_made, 1 - scores, scores).clip(0, 1)
        self._stakes = self._doubts * _bits(*_sizes_of_sides(merges, sizes).T)
        self._keys = pair_keys(*merges.T)

    def stakes(self, lookup: np.ndarray, parted: np.ndarray, edits: list[Edit]) -> np.ndarray:
        """Of each row, with 0 for those that are settled or not worth the time."""
        stakes, segments = self._stakes.copy(), lookup[self._merges]
        is_one = segments[:, 0] == segments[:, 1]
        # A merge that was not made is now one between whole segments, which edits have changed.
        unmade = np.flatnonzero(~self._is_made)
        sizes = np.bincount(lookup, self._sizes)[segments[unmade]]
        is_refused = np.isin(pair_keys(*segments[unmade].T), pair_keys(*lookup[parted].T))
        stakes[unmade] = self._doubts[unmade] * _bits(*sizes.T) * ~is_refused
        stakes[is_one != self._is_made] = 0

        asked = as_pairs(edit.question for edit in edits if edit.question)
        is_asked_about = np.zeros(len(lookup), bool)
        is_asked_about[asked] = True
        likely = np.flatnonzero(is_asked_about[self._merges[:, 0]])
        stakes[likely[np.isin(self._keys[likely], pair_keys(*asked.T))]] = 0

        is_verified = np.zeros(lookup.max() + 1, bool)
        is_verified[lookup[[edit.verified[0] for edit in edits if edit.verified]]] = True
        stakes[is_verified[segments[:, 0]] | is_verified[segments[:, 1]]] = 0
        return np.where(stakes >= _LEAST_STAKE, stakes, 0)


def _bits(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """What the variation of information, times the volume's voxels, changes by in a merge."""
    return (xlogy(a + b, a + b) - xlogy(a, a) - xlogy(b, b)) / np.log(2)


@numba.njit(cache=True)
def _sizes_of_sides(merges: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Just before each merge. They are 0 for one that joins nothing new."""
    parents, sizes, sides = np.arange(len(sizes)), sizes.copy(), np.zeros(merges.shape)
    for row in range(len(merges)):
        a, b = root_of(parents, merges[row, 0]), root_of(parents, merges[row, 1])
        if a != b:
            sides[row, 0], sides[row, 1] = sizes[a], sizes[b]
            parents[max(a, b)], sizes[min(a, b)] = min(a, b), sizes[a] + sizes[b]
    return sides
