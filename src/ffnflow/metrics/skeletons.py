"""How far one can follow the true skeletons through a segmentation."""

from collections.abc import Collection
from dataclasses import replace

import edt
import fastremap
import numpy as np

from ffnflow.geometry import VoxelSize, has_thick_sections
from ffnflow.metrics.counts import Counts, ratio
from ffnflow.volumes.ids import has_id
from ffnflow.volumes.skeletons import Skeletons

_SKIN = 2  # voxels
_LEAST_CORE = 100  # voxels
_SHORTEST_BRANCH = 10  # voxels, beyond 1.5 times the local radius

EDGE_KINDS = ("correct_edges", "split_edges", "merged_edges", "omitted_edges")


def skeletonise(labels: np.ndarray, voxel_size: VoxelSize) -> Skeletons:
    """TEASAR on the objects' cores. Its branches end on the surface, where a boundary that is off
    by one voxel would count as a merge."""
    import kimimaro  # takes a second

    labels, _ = fastremap.renumber(labels)
    # Like edt itself, this measures to the nearest voxel of another label.
    depth = [edt.edt(one) for one in labels] if has_thick_sections(voxel_size) else edt.edt(labels)
    found = kimimaro.skeletonize(
        labels * (np.asarray(depth) > _SKIN),
        teasar_params={"scale": 1.5, "const": _SHORTEST_BRANCH * min(voxel_size)},
        anisotropy=voxel_size,
        dust_threshold=_LEAST_CORE,
        progress=False,
    )
    parts = []
    for _, one in sorted(found.items()):
        count = len(one.vertices)
        owners, radii = np.ones(count, int), np.zeros(count)
        parts.append(Skeletons(one.vertices, owners, one.edges.astype(int), radii))
    skeletons = Skeletons.joined(parts)
    return replace(skeletons, positions=np.round(skeletons.positions / voxel_size))


def pieces_of_objects(labels: np.ndarray, skeletons: Skeletons) -> np.ndarray:
    """For each node, the connected piece of its object. One piece may have several cores."""
    from skimage.measure import label

    return label(fastremap.renumber(labels)[0])[tuple(skeletons.voxels.T)].astype(int)


def count_edges(
    skeletons: Skeletons,
    segments: np.ndarray,
    voxel_size: VoxelSize,
    far_segments: Collection[int] = (),
    pieces: np.ndarray | None = None,
) -> Counts:
    """Count edges by kind, given each node's segment or 0. Counts can be added over volumes.

    A neuron that leaves the volume and comes back has several `pieces`, which no segmentation of
    the volume can be asked to join. By default they are the skeletons' components.
    """
    if pieces is None:
        pieces = skeletons.components().astype(int)
    ids, segment = np.unique(segments, return_inverse=True)
    touches = np.unique(skeletons.owners * len(ids) + segment)
    has_several_owners = np.bincount(touches % len(ids), minlength=len(ids)) > 1
    merges = (has_several_owners | has_id(ids, far_segments)) & (ids != 0)
    _, run = np.unique(pieces * len(ids) + segment, return_inverse=True)
    a, b = skeletons.edges.T
    lengths = np.linalg.norm((skeletons.positions[a] - skeletons.positions[b]) * voxel_size, axis=1)
    omitted = (segments[a] == 0) | (segments[b] == 0)
    split = ~omitted & (segment[a] != segment[b])
    merged = ~omitted & ~split & merges[segment[a]]
    correct = ~(omitted | split | merged)
    kinds = zip(EDGE_KINDS, (correct, split, merged, omitted), strict=True)
    return Counts(
        {kind: int(edges.sum()) for kind, edges in kinds},
        merging_segments=int(merges.sum()),
        skeleton_nm=float(lengths.sum()),
        run_squares=float(np.square(np.bincount(run[a], lengths * correct)).sum()),
        skeleton_squares=float(np.square(np.bincount(pieces[a], lengths)).sum()),
    )


def skeleton_scores(counts: Counts) -> dict[str, float]:
    return {
        "run_length_nm": ratio(counts["run_squares"], counts["skeleton_nm"]),
        "normalised_run_length": ratio(counts["run_squares"], counts["skeleton_squares"]),
        "edge_accuracy": ratio(counts["correct_edges"], sum(counts[kind] for kind in EDGE_KINDS)),
        **{key: counts[key] for key in (*EDGE_KINDS, "merging_segments")},
    }
