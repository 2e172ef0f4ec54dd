"""Scores of a segmentation, all taken from its table of overlaps with the truth."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from ffnflow.metrics.counts import Counts, ratio


@dataclass(frozen=True)
class Overlaps:
    """The voxels that each true object shares with each segment. Truth 0 is left out."""

    truth: np.ndarray  # uint64
    segment: np.ndarray  # uint64
    voxels: np.ndarray

    @staticmethod
    def of(truth: np.ndarray, segmentation: np.ndarray) -> "Overlaps":
        counted = truth != 0
        ids, segments = (array[counted].astype(np.uint64) for array in (truth, segmentation))
        return Overlaps(ids, segments, np.ones(counted.sum(), np.int64))._runs()._pooled()

    @staticmethod
    def total(tables: Iterable["Overlaps"]) -> "Overlaps":
        """Pool the tables. They wait until they match the result's size, which saves sorting."""
        held = [Overlaps.of(np.zeros(0), np.zeros(0))]
        for table in tables:
            held.append(table)
            if sum(len(one.voxels) for one in held) > 2 * len(held[0].voxels):
                held = [_joined(held)]
        return _joined(held)

    def relabelled(self, lookup: np.ndarray) -> "Overlaps":
        return replace(self, segment=lookup[self.segment].astype(np.uint64))._pooled()

    def segmented(self) -> "Overlaps":
        return self._rows(self.segment != 0)

    def counts(self) -> Counts:
        """Sums that can be added over volumes, whose ids are then told apart."""
        groupings = {
            "pair": self.voxels,
            "truth": _sizes(self.truth, self.voxels),
            "segment": _sizes(self.segment, self.voxels),
            "volume": self.voxels.sum(keepdims=True)[: len(self.voxels)],
        }
        counts = Counts(voxels=int(self.voxels.sum()), segmented=int(self.segmented().voxels.sum()))
        for name, sizes in groupings.items():
            counts[f"{name}_bits"] = float((sizes * np.log2(sizes)).sum())
            counts[f"{name}_squares"] = float(np.square(sizes, dtype=float).sum())
        return counts

    def _rows(self, chosen: np.ndarray) -> "Overlaps":
        return Overlaps(self.truth[chosen], self.segment[chosen], self.voxels[chosen])

    def _runs(self) -> "Overlaps":
        """Neighbouring rows of one pair become one."""
        differs = np.ones(len(self.voxels), bool)
        differs[1:] = (self.truth[1:] != self.truth[:-1]) | (self.segment[1:] != self.segment[:-1])
        starts = np.flatnonzero(differs)
        return replace(self._rows(starts), voxels=np.add.reduceat(self.voxels, starts))

    def _pooled(self) -> "Overlaps":
        return self._rows(np.lexsort((self.segment, self.truth)))._runs()


def _joined(tables: list[Overlaps]) -> Overlaps:
    columns = zip(*((table.truth, table.segment, table.voxels) for table in tables), strict=True)
    return Overlaps(*map(np.concatenate, columns))._pooled()


def _sizes(ids: np.ndarray, voxels: np.ndarray) -> np.ndarray:
    return np.bincount(np.unique(ids, return_inverse=True)[1], voxels)


def segmentation_scores(counts: Counts) -> dict[str, float]:
    """VOI in bits, Rand error and coverage. The baseline makes one segment of each volume."""

    def entropy(given: str, finer: str) -> float:
        return max(ratio(counts[f"{given}_bits"] - counts[f"{finer}_bits"], counts["voxels"]), 0.0)

    split, merge = entropy("truth", "pair"), entropy("segment", "pair")
    both = counts["truth_squares"] + counts["segment_squares"]
    return {
        "voi_split": split,
        "voi_merge": merge,
        "adapted_rand_error": 1 - ratio(2 * counts["pair_squares"], both),
        "coverage": ratio(counts["segmented"], counts["voxels"]),
        "voi": split + merge,
        "baseline_voi": entropy("volume", "truth"),
    }
