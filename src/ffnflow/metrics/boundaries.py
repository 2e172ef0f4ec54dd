"""How well affinities find the boundaries. Arrays have the shortest offsets as their last axis."""

import numpy as np

from ffnflow.metrics.counts import Counts, ratio
from ffnflow.metrics.overlays import grey_pixels


def count_boundaries(targets: np.ndarray, predicted: np.ndarray, known: np.ndarray) -> Counts:
    true, found = known & (targets == 0), known & (predicted < 0.5)
    counts = {"boundaries": true, "predicted": found, "hits": true & found}
    return Counts({name: int(np.count_nonzero(array)) for name, array in counts.items()})


def boundary_scores(counts: Counts) -> dict[str, float]:
    hits, true, found = counts["hits"], counts["boundaries"], counts["predicted"]
    return {
        "precision": ratio(hits, found),
        "recall": ratio(hits, true),
        "f1": ratio(2 * hits, true + found),
        "patches": counts["patches"],
    }


def boundary_pictures(image: np.ndarray, targets: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """uint8 (3, height, width) of a normalised section."""
    affinities = (255 * array.mean(axis=-1) for array in (targets, predicted))
    return np.stack([grey_pixels(image), *affinities]).astype(np.uint8)
