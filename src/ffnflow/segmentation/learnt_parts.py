"""Merges a part of a graph by the learnt score, after the merges that the mean makes sure of."""

import numpy as np

from ffnflow.artifacts.documents import Arrays, below, prefixed, stacked
from ffnflow.artifacts.segmentations import Merges
from ffnflow.geometry import VoxelSize
from ffnflow.segmentation.agglomeration import Part, by_falling_score, groups_of, merge_part_above
from ffnflow.segmentation.merge_features import LOG_SMALLER_SIZE, MEAN_AFFINITY
from ffnflow.segmentation.regions import Regions, contact_sums
from ffnflow.segmentation.sweep import Score, Sweep
from ffnflow.segmentation.trees import probabilities_by
from ffnflow.settings.trees import Trees

SURE = 0.95  # a mean affinity
_LARGE = 150_000  # voxels; the trees learn from only about ten merges of two such regions


def merge_score(trees: Trees) -> Score:
    """The trees' probability, but two large regions also need a high affinity.

    A training volume has hardly any false contacts of that size, so the trees trust them too much.
    """
    probabilities = probabilities_by(trees)

    def score(features: np.ndarray) -> np.ndarray:
        are_large = features[:, LOG_SMALLER_SIZE] > np.log(_LARGE)
        most = np.where(are_large, features[:, MEAN_AFFINITY] ** 2, 1)
        return np.minimum(probabilities(features), most)

    return score


def merge_part_by_trees(part: Part, trees: Trees, voxel_size: VoxelSize) -> tuple[Merges, Arrays]:
    """The sure merges are exactly those of the whole graph, and their probability is 1."""
    sure, waiting, left = merge_part_above(part, SURE)
    ids, regions, witnesses = _regions_of(part)
    owners = groups_of(len(ids), np.searchsorted(ids, sure.ends))
    is_named = np.isin(ids, part.frozen) | np.isin(ids, waiting.ends)  # later parts go by these

    is_frozen = np.bincount(owners, is_named) > 0
    sweep = Sweep(regions.merged(owners), merge_score(trees), voxel_size, is_frozen)
    pairs, scores = [sure.witnesses], [np.maximum(sure.means, 1)]
    for step in sweep:
        pairs.append(witnesses[step.regions.witnesses[step.merging]])
        scores.append(step.merge_scores)
        owners = step.groups[owners]

    groups = sweep.is_frozen.cumsum() * sweep.is_frozen  # all others become region 0
    regions, owners = sweep.regions.merged(groups), groups[owners]
    names = ids[np.unique(owners, return_index=True)[1]]
    names[owners[is_named]] = ids[is_named]
    left |= {"ids": names[1:], "bodies": regions.bodies[1:]}
    contacts = {
        "ends": names[regions.ends],
        "sums": regions.contacts,
        "witnesses": witnesses[regions.witnesses],
        "ceilings": regions.ceilings,
    }
    merges = by_falling_score(np.concatenate(pairs), np.concatenate(scores))
    return merges, left | prefixed("contacts", contacts)


def _regions_of(part: Part) -> tuple[np.ndarray, Regions, np.ndarray]:
    """The regions' ids in rising order from 0, the regions, and the pairs that witness contacts."""
    edges, order = part.edges, np.argsort(part.left["ids"])
    ids = np.pad(part.left["ids"][order], (1, 0))
    new = {
        "ends": edges.ends,
        "sums": contact_sums(edges),
        "witnesses": edges.ends,
        "ceilings": np.ones(len(edges.ends)),
    }
    contacts = stacked([new, below("contacts", part.left)])
    ends, bodies = np.searchsorted(ids, contacts["ends"]), part.left["bodies"][order]
    regions = Regions.of_sums(bodies, ends, contacts["sums"], contacts["ceilings"])
    return ids, regions, contacts["witnesses"]
