"""The graph of touching fragments, and the order in which they merge."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ffnflow.geometry import Box, Vec3, negate
from ffnflow.io.segmentations import FragmentGraph


def agglomerate(
    fragments: np.ndarray, nearest: np.ndarray, offsets: Sequence[Vec3]
) -> FragmentGraph:
    """`nearest` is (z, y, x, offsets). Fragment 0 joins nothing."""
    edges, sums, counts = _contacts(fragments, nearest, offsets)
    return FragmentGraph(fragments, edges, sums, counts, *_merge_by_mean(edges, sums, counts))


def graph_of_pairs(fragments: np.ndarray, pairs: np.ndarray, scores: np.ndarray) -> FragmentGraph:
    """Each pair was judged on its own, so each one above a threshold merges. 0 never does."""
    edges = pairs.astype(np.uint32)
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]
    counts = np.ones(len(edges), int)
    return FragmentGraph(fragments, edges, scores, counts, edges[order], scores[order])


def lookup_table(graph: FragmentGraph, threshold: float) -> np.ndarray:
    """Each fragment's segment, after the merges that scored above `threshold`. 0 stays 0."""
    size, merged = int(graph.fragments.max()) + 1, graph.merges[graph.merge_scores > threshold]
    links = sparse.coo_array((np.ones(len(merged), bool), tuple(merged.T)), (size, size))
    return connected_components(links, directed=False)[1].astype(np.uint32)


def _contacts(
    fragments: np.ndarray, nearest: np.ndarray, offsets: Sequence[Vec3]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    whole, keys, values = Box.of_shape(fragments.shape), [], []
    for channel, offset in enumerate(offsets):
        box = whole & whole.shift(negate(offset))
        here, there = fragments[box.slices], fragments[box.shift(offset).slices]
        touching = (here != there) & (here != 0) & (there != 0)
        a, b = here[touching].astype(np.uint64), there[touching].astype(np.uint64)
        keys.append(np.minimum(a, b) << 32 | np.maximum(a, b))
        values.append(nearest[..., channel][box.slices][touching])
    pairs, which, counts = np.unique(np.concatenate(keys), return_inverse=True, return_counts=True)
    edges = np.column_stack([pairs >> 32, pairs & 0xFFFFFFFF]).astype(np.uint32)
    return edges, np.bincount(which, np.concatenate(values)).astype(float), counts


def _merge_by_mean(
    edges: np.ndarray, sums: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge the pair of highest mean affinity, pool their edges, and repeat.

    A pooled mean lies between its parts, so scores never rise, and a threshold is a prefix.
    """
    contacts: dict[int, dict[int, tuple[float, int]]] = defaultdict(dict)
    queue = []
    for (a, b), total, count in zip(edges.tolist(), sums.tolist(), counts.tolist(), strict=True):
        contacts[a][b] = contacts[b][a] = total, count
        queue.append((-total / count, a, b, count))
    heapq.heapify(queue)
    merges, scores = [], []
    while queue:
        score, a, b, count = heapq.heappop(queue)
        if contacts[a].get(b, (0, 0))[1] != count:  # the edge has since been pooled or moved
            continue
        if len(contacts[a]) < len(contacts[b]):
            a, b = b, a
        merges.append((a, b))
        scores.append(-score)
        for other, (total, count) in contacts.pop(b).items():
            del contacts[other][b]
            if other != a:
                more, others = contacts[a].get(other, (0, 0))
                total, count = contacts[a][other] = contacts[other][a] = (
                    total + more,
                    count + others,
                )
                heapq.heappush(queue, (-total / count, a, other, count))
    return np.array(merges, np.uint32).reshape(-1, 2), np.minimum.accumulate(
        np.array(scores, float)
    )
