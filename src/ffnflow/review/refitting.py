"""Fits a model's merge score to a person's edits.

The trees keep their shape, and only their leaves move. So a few answers correct what the model has
learnt, and do not replace it.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse
from scipy.special import expit

from ffnflow.artifacts.groups import LEARNT_FROM, SEGMENTATION, members
from ffnflow.artifacts.models import read_card, read_weights, save_model, weights_digest
from ffnflow.artifacts.segmentations import Edges
from ffnflow.artifacts.starter import means_starter, starter_folder
from ffnflow.errors import UserError
from ffnflow.geometry import VoxelSize
from ffnflow.log import log
from ffnflow.segmentation.contacts import pair_keys
from ffnflow.segmentation.learnt_merging import sure_groups
from ffnflow.segmentation.learnt_parts import merge_score
from ffnflow.segmentation.merge_features import ContactFeatures
from ffnflow.segmentation.regions import Regions
from ffnflow.segmentation.sweep import Sweep
from ffnflow.settings.trees import Trees
from ffnflow.volumes.edits.edited import EditedSegmentation
from ffnflow.volumes.edits.linking import Decisions
from ffnflow.volumes.edits.log import standing
from ffnflow.volumes.volume import open_volume

_LEAF_STDDEV = 0.15  # how far a leaf is expected to move; a hundred add up to a logit
_LEAST_EXAMPLES = 10


class Graph(NamedTuple):
    """As the model saw it: in its own voxels."""

    edges: Edges
    bodies: np.ndarray
    voxel_size: VoxelSize


def refit(model: Path, path: Path, new_model: Path) -> None:
    if new_model.exists():
        raise UserError(f"{new_model} exists. Name a new folder for the refitted model.")
    stored, folder = EditedSegmentation(path), model
    if means_starter(model):
        folder = starter_folder(open_volume(f"{path}:fragments").voxel_size or (1, 1, 1))
    card, weights = read_card(folder), read_weights(folder)
    if not (trees := getattr(card, "trees_in_use", None)):
        raise UserError(
            f"{model} has no learnt merge score. Train it on verified segments instead."
        )
    if not members(path) >= set(LEARNT_FROM):
        raise UserError(f"{path} lacks what the score is computed from. Segment the image again.")
    if _inputs_of(path)["the model's weights"] != weights_digest(weights):
        raise UserError(
            f"{path} was made by another model than {model}. Give the one that made it."
        )
    features, answers = examples_of(stored, trees, stored_graph(stored, card.voxel_size))
    if len(answers) < _LEAST_EXAMPLES:
        raise UserError(
            f"The edits of {path} judge {len(answers)} contacts, and at least {_LEAST_EXAMPLES} "
            "are needed. Answer more questions in `ffnflow review`."
        )
    fitted = refitted(trees, features, answers)
    save_model(new_model, card.model_copy(update={"trees": fitted}), weights)
    before, after = (
        np.mean((merge_score(one)(features) > stored.threshold) == (answers > 0.5))
        for one in (trees, fitted)
    )
    log.info(
        f"{new_model} agrees with the edits on {after:.0%} of {len(answers):,} contacts, and "
        f"{model} on {before:.0%}."
    )


def stored_graph(stored: EditedSegmentation, usual_size: VoxelSize | None) -> Graph:
    """`usual_size` stands in for a voxel size that the image did not state."""
    tables = sorted(name for name in members(stored.path) if name.startswith("edge_"))
    columns = {name.removeprefix("edge_"): stored.table(name) for name in tables}
    edges = Edges(ends=stored.table("edges"), **columns)
    steps = np.divide(stored.fragments.shape, _inputs_of(stored.path)["the resampling"])
    edges = edges._replace(positions=((edges.positions + 0.5) / steps).astype(np.int32))
    z, y, x = steps * stored.fragments.attributes.get("resolution", usual_size or 1)
    return Graph(edges, stored.table("bodies"), (z, y, x))


def examples_of(
    stored: EditedSegmentation, trees: Trees, graph: Graph
) -> tuple[np.ndarray, np.ndarray]:
    """The features of the contacts that edits have judged, and the share of yes for each.

    A contact is taken as it was when the score decided on it: as it merged, or at the threshold.
    """
    pairs, are_joined = _judged_pairs(stored)
    edges = graph.edges.where(_near(stored, pairs))
    features, answers = [], []
    for regions, owners, next_owners in _states(
        stored.threshold, trees, graph._replace(edges=edges)
    ):
        is_decided = next_owners[pairs[:, 0]] == next_owners[pairs[:, 1]]
        keys, decided = pair_keys(*regions.ends.T), pair_keys(*owners[pairs[is_decided]].T)
        contacts = np.flatnonzero(np.isin(keys, decided))
        contacts = contacts[np.argsort(keys[contacts])]
        touch = np.isin(decided, keys[contacts])
        rows = np.searchsorted(keys[contacts], decided[touch])
        answers.append(np.bincount(rows, are_joined[is_decided][touch]) / np.bincount(rows))
        features.append(ContactFeatures(regions, graph.voxel_size)[:][contacts])
    return np.concatenate(features), np.concatenate(answers)


def refitted(trees: Trees, features: np.ndarray, answers: np.ndarray) -> Trees:
    """A logistic regression on the leaves, with a prior that holds each near its old value."""
    leaves, values = _leaves_reached(trees, features), np.array(trees.value)
    old_logits = trees.bias + leaves @ values

    def loss_and_gradient(moves: np.ndarray) -> tuple[float, np.ndarray]:
        logits, pull = old_logits + leaves @ moves, moves / _LEAF_STDDEV**2
        loss = (np.logaddexp(0, logits) - answers * logits).sum() + moves @ pull / 2
        return loss, leaves.T @ (expit(logits) - answers) + pull

    best = optimize.minimize(loss_and_gradient, 0 * values, jac=True, method="L-BFGS-B")
    return trees.model_copy(update={"value": tuple((values + best.x).tolist())})


def _inputs_of(path: Path) -> dict:
    return json.loads(SEGMENTATION.stamp_of(path)["provenance"])["inputs"]


def _judged_pairs(stored: EditedSegmentation) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of fragments, and whether each lies in one neuron."""
    joined, parted, verified = Decisions.of(standing(stored.edits), stored.count)
    edges = stored.contacts[0][verified[stored.contacts[0]].any(axis=1)]
    inside = verified[edges[:, 0]] == verified[edges[:, 1]]
    answers = np.concatenate([np.ones(len(joined)), np.zeros(len(parted)), inside])
    return np.concatenate([joined, parted, edges]), answers


def _near(stored: EditedSegmentation, pairs: np.ndarray) -> np.ndarray:
    """The edges of the pairs' segments. The rest of a large graph would only cost time."""
    segments = stored.segments.lookup
    return np.isin(segments, segments[pairs])[stored.contacts[0]].any(axis=1)


def _states(
    threshold: float, trees: Trees, graph: Graph
) -> Iterator[tuple[Regions, np.ndarray, np.ndarray]]:
    """The regions on the way to the threshold, and each fragment's region then and next."""
    regions = Regions.of_fragments(graph.edges, graph.bodies)
    owners = sure_groups(regions)
    sweep = Sweep(regions.merged(owners), merge_score(trees), graph.voxel_size)
    for step in sweep:
        if step.level < threshold:
            break
        yield step.regions, owners, step.groups[owners]
        owners = step.groups[owners]
    yield sweep.regions, owners, np.zeros_like(owners)


def _leaves_reached(trees: Trees, features: np.ndarray) -> sparse.csr_array:
    """(examples, nodes), with a 1 for the leaf of each tree."""
    feature, bound, left, right = map(
        np.array, (trees.feature, trees.value, trees.left, trees.right)
    )
    nodes = np.tile(trees.roots, (len(features), 1))
    while left[nodes].any():
        goes_left = np.take_along_axis(features, feature[nodes], axis=1) <= bound[nodes]
        nodes = np.where(left[nodes] == 0, nodes, np.where(goes_left, left[nodes], right[nodes]))
    rows = np.arange(len(nodes)).repeat(nodes.shape[1])
    return sparse.csr_array((np.ones(nodes.size), (rows, nodes.ravel())), (len(nodes), len(bound)))
