"""Voxel scores of the canvas that an FFN leaves on one patch."""

import math

import numpy as np

from ffnflow.metrics.counts import Counts, ratio

TARGET_INSIDE, TARGET_OUTSIDE = 0.95, 0.05
_CONFIDENT = 0.9  # the field's standard; independent of the move threshold


def logit(probability: float) -> np.float32:
    return np.float32(math.log(probability / (1 - probability)))


def count_patch(logits: np.ndarray, inside: np.ndarray, known: np.ndarray) -> Counts:
    """Compare a canvas with the true object, `inside`. Voxels not `known` count nowhere."""
    masked = known.size - _count(known)
    if masked:
        logits, inside = logits[known], inside[known]
    logits, inside = logits.ravel(), inside.ravel()
    confident, likely = logits >= logit(_CONFIDENT), logits >= 0
    true, tp, tp_at_half = _count(inside), _count(confident & inside), _count(likely & inside)
    fp = _count(confident) - tp
    return Counts(
        patches=1,
        tp=tp,
        fp=fp,
        fn=true - tp,
        tn=inside.size - true - fp,
        tp_at_half=tp_at_half,
        fp_at_half=_count(likely) - tp_at_half,
        masked=masked,
        patch_loss_sum=ratio(_summed_cross_entropy(logits, inside), logits.size),
    )


def _summed_cross_entropy(logits: np.ndarray, inside: np.ndarray) -> float:
    """Σ max(x, 0) − x·target + log(1 + exp(−|x|)), term by term in one buffer."""
    terms = logits * inside
    total = (TARGET_OUTSIDE - TARGET_INSIDE) * float(terms.sum())
    total += (0.5 - TARGET_OUTSIDE) * float(logits.sum())
    total += 0.5 * float(np.abs(logits, out=terms).sum())
    for function in (np.negative, np.exp, np.log1p):
        function(terms, out=terms)
    return total + float(terms.sum())


def patch_scores(counts: Counts) -> dict[str, float]:
    tp, fp, fn, tn = counts["tp"], counts["fp"], counts["fn"], counts["tn"]
    true, voxels = tp + fn, tp + fp + fn + tn
    likely = counts["tp_at_half"] + counts["fp_at_half"]
    return {
        "precision": ratio(tp, tp + fp),
        "recall": ratio(tp, true),
        "f1": ratio(2 * tp, true + tp + fp),
        "f1_at_half": ratio(2 * counts["tp_at_half"], true + likely),
        "baseline_f1": ratio(2 * true, true + voxels),  # of calling every voxel the object
        "accuracy": ratio(tp + tn, voxels),
        "specificity": ratio(tn, tn + fp),
        "patch_loss": ratio(counts["patch_loss_sum"], counts["patches"]),
        "masked_voxel_fraction": ratio(counts["masked"], voxels + counts["masked"]),
        "patches": counts["patches"],
    }


def _count(mask: np.ndarray) -> int:
    return int(np.count_nonzero(mask))
