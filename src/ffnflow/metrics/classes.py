"""Voxel scores of a mask network, all taken from the confusion matrix."""

from collections.abc import Mapping

import numpy as np

from ffnflow.metrics.counts import Counts, ratio

CLASS_SCORES = ("dice", "iou", "precision", "recall")
_CELL = "confusion_"


def count_confusion(truth: np.ndarray, predicted: np.ndarray, known: np.ndarray) -> Counts:
    """The confusion matrix of two uint8 arrays. Cells that stay 0 are left out."""
    pairs = np.bincount(truth[known].astype(np.intp) << 8 | predicted[known])
    return Counts({f"{_CELL}{i >> 8}_{i & 255}": int(pairs[i]) for i in np.flatnonzero(pairs)})


def is_cell(key: str) -> bool:
    return key.startswith(_CELL)


def confusion_matrix(counts: Mapping[str, float], classes: int) -> np.ndarray:
    """Rows are true classes, and columns predicted ones."""
    matrix = np.zeros((classes, classes), np.int64)
    for key in filter(is_cell, counts):
        true, predicted = map(int, key.removeprefix(_CELL).split("_"))
        matrix[true, predicted] = counts[key]
    return matrix


def class_scores(counts: Counts, classes: int) -> dict[str, float]:
    """Each class's scores, and their means without class 0 and those not in the truth."""
    matrix = confusion_matrix(counts, classes)
    true, predicted, total = matrix.sum(axis=1).tolist(), matrix.sum(axis=0).tolist(), matrix.sum()
    each = {}
    for c, hits in enumerate(matrix.diagonal().tolist()):
        each[f"dice_{c}"] = ratio(2 * hits, true[c] + predicted[c])
        each[f"iou_{c}"] = ratio(hits, true[c] + predicted[c] - hits)
        each[f"precision_{c}"] = ratio(hits, predicted[c])
        each[f"recall_{c}"] = ratio(hits, true[c])
    present = [c for c in range(1, classes) if true[c]]

    def mean(score: str) -> float:
        return ratio(sum(each[f"{score}_{c}"] for c in present), len(present))

    everywhere = [2 * true[c] / (true[c] + int(total)) for c in present]
    return {
        "mean_dice": mean("dice"),
        "baseline_dice": ratio(sum(everywhere), len(present)),  # of finding each class everywhere
        "mean_precision": mean("precision"),
        "mean_recall": mean("recall"),
        "accuracy": ratio(int(matrix.trace()), int(total)),
        "patches": counts["patches"],
        **each,
    }
