"""A perfect result scores perfectly, and one huge segment does not."""

import h5py
import numpy as np
import pytest
from oracles import agglomerate
from saved_models import edge_finder
from support import blobs, write_volume

from ffnflow.artifacts.models import read_card
from ffnflow.artifacts.statistics import measure
from ffnflow.errors import UserError
from ffnflow.evaluation.score import score, score_skeletons
from ffnflow.evaluation.segmented import Segmented, Truth, scores_of
from ffnflow.geometry import Box
from ffnflow.metrics import reach
from ffnflow.metrics.skeletons import count_edges, pieces_of_objects, skeleton_scores, skeletonise
from ffnflow.settings.volumes import SkeletonSource, VolumeSource
from ffnflow.volumes.skeletons import Skeletons

SIZE = (30, 8, 10)


def traced(folder, voxels, radius=0):
    """One unbranched neuron."""
    lines = [f"{i + 1} 0 {x} {y} {z} {radius} {i or -1}" for i, (z, y, x) in enumerate(voxels)]
    (folder / "a.swc").write_text("\n".join(lines))
    return SkeletonSource(path=str(folder / "a.swc"), unit="voxel")


def scores(folder, source, segments, size=SIZE, block=(4, 16, 24)):
    return score_skeletons(source, str(write_volume(folder / "s.h5", size, labels=segments)), block)


def random_forest(rng, shape, nodes):
    parents = [(i, rng.integers(i)) for i in range(1, nodes)]
    owners = rng.integers(1, 3, nodes)
    edges = np.array([(a, b) for a, b in parents if owners[a] == owners[b]])
    return Skeletons(rng.integers(shape, size=(nodes, 3)) * 1.0, owners, edges, np.zeros(nodes))


@pytest.mark.parametrize("second_id", [1, 2])
def test_a_neuron_that_leaves_the_box_and_comes_back(tmp_path, second_id):
    there = [(2, 5, x) for x in range(0, 70, 10)]
    source = traced(tmp_path, there + [(2, 25, x) for _, _, x in reversed(there)])
    segments = np.zeros((6, 30, 55), "u4")
    segments[1:4, 3:8], segments[1:4, 23:28] = 1, second_id
    found = scores(tmp_path, source, segments)
    assert (found["normalised_run_length"], found["edge_accuracy"]) == pytest.approx((1, 1))
    assert found["run_length_nm"] == pytest.approx(500)


def test_a_labelled_neuron_in_two_pieces_is_two_runs_and_one_with_a_neck_is_one():
    labels = np.zeros((9, 30, 70), "u4")
    labels[:, 1:10], labels[:, 18:27] = 5, 5
    for neck, expected in ((0, 1), (5, 0.5)):
        labels[4, 10:18, 30] = neck
        skeletons = skeletonise(labels, (10, 10, 10))
        at_nodes, pieces = 1 + (skeletons.voxels[:, 1] > 14), pieces_of_objects(labels, skeletons)
        found = skeleton_scores(count_edges(skeletons, at_nodes, (10, 10, 10), pieces=pieces))
        assert found["normalised_run_length"] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("seed", range(6))
def test_run_length_equals_a_count_over_pairs_of_edges(seed):
    rng = np.random.default_rng(seed)
    whole = random_forest(rng, (5, 9, 13), 60)
    skeletons = whole.keeping(whole.lies_in(Box((0, 0, 0), (5, 9, 11))))
    segments = 3 * skeletons.owners + rng.integers(2, size=len(skeletons.owners))
    piece = list(range(len(segments)))
    for a, b in skeletons.edges:
        piece = [piece[a] if one == piece[b] else one for one in piece]
    runs = perfect = 0
    for a, b in skeletons.edges:
        for c, d in skeletons.edges:
            lengths = [
                np.linalg.norm(np.diff(skeletons.positions[[*e]], axis=0) * SIZE)
                for e in ((a, b), (c, d))
            ]
            if piece[a] == piece[c]:
                perfect += np.prod(lengths)
                runs += np.prod(lengths) * (len(set(segments[[a, b, c, d]])) == 1)
    found = skeleton_scores(count_edges(skeletons, segments, SIZE))
    assert found["normalised_run_length"] == pytest.approx(runs / perfect)


@pytest.mark.parametrize("size", [SIZE, (400, 200, 200)], ids=["small", "large"])
def test_one_segment_for_everything_is_a_merger(tmp_path, size):
    source = traced(tmp_path, [(5, 20, 0), (5, 20, 59)])
    segments = np.full((11, 40, 60), 2**63 + 1, "u8")
    found = scores(tmp_path, source, segments, size)
    assert (found["run_length_nm"], found["merging_segments"]) == (0, 1)
    segments[3:8, 14:27] += 1
    assert scores(tmp_path, source, segments, size)["normalised_run_length"] == pytest.approx(1)


def test_a_thin_merger_is_followed_through_blocks_without_nodes(tmp_path):
    source, size = traced(tmp_path, [(2, 2, 0), (2, 2, 20)]), (200, 100, 100)
    segments = np.zeros((6, 90, 30), "u4")
    segments[1:4, :5], segments[1:4, :20, 8:12] = 1, 1
    assert scores(tmp_path, source, segments, size, (4, 5, 7))["merging_segments"] == 0
    segments[1:4, :30, 8:12] = 1
    assert scores(tmp_path, source, segments, size, (4, 5, 7))["merging_segments"] == 1
    thick = traced(tmp_path, [(2, 2, 0), (2, 2, 20)], radius=10)
    assert scores(tmp_path, thick, segments, size, (4, 5, 7))["merging_segments"] == 0


@pytest.mark.parametrize("seed", range(6))
def test_distances_equal_those_to_every_edge(seed):
    rng, shape = np.random.default_rng(seed), (7, 40, 90)
    whole = random_forest(rng, (9, 50, 100), 12)
    measured = reach.Reach(whole.keeping(whole.lies_in(Box.of_shape(shape))), shape, SIZE)
    voxels, expected = rng.integers(shape, size=(50, 3)), np.full(50, np.inf)
    nodes = np.flatnonzero(whole.owners == 1)
    for a, b in [*(e for e in whole.edges if e[0] in nodes), *zip(nodes, nodes, strict=True)]:
        for point in np.linspace(whole.positions[a], whole.positions[b], 300):
            expected = np.minimum(expected, np.linalg.norm((voxels - point) * SIZE, axis=1))
    np.testing.assert_allclose(measured.distances(1, voxels), expected, atol=8)  # nm


@pytest.mark.parametrize("seed", range(4))
def test_far_segments_do_not_depend_on_the_blocks(seed):
    rng, shape, size = np.random.default_rng(seed), (9, 21, 34), (200, 100, 100)
    segments, skeletons = blobs(rng, shape, range(30)), random_forest(rng, (4, 9, 12), 12)
    at_nodes, measured = segments[tuple(skeletons.voxels.T)], reach.Reach(skeletons, shape, size)
    far = reach.FarSegments(measured, at_nodes)
    for box in Box.of_shape(shape).blocks((4, 5, 7)):
        lattice = measured.lattice_in(box)
        far.add(lattice, segments[tuple(lattice.T)])
    expected = set()
    for segment in set(at_nodes.tolist()) - {0}:
        owner, *others = set(skeletons.owners[at_nodes == segment])
        distances = measured.distances(owner, np.argwhere(segments == segment))
        if not others and distances.max() > reach.FARTHEST_NM:
            expected.add(segment)
    assert far.found == expected


def test_merging_everything_does_not_win_the_choice_of_threshold(project, neurites):
    with h5py.File(neurites) as file:
        labels = file["labels"][:]
    source = traced(project.folder, np.argwhere(labels == labels[28, 18, 20])[[0, -1]])
    volume = measure(VolumeSource(name="v", image=f"{neurites}:raw")).open()
    truth = Truth(volume, read_card(edge_finder(project.folder / "model")), source)
    fragments, offsets = labels + 1, [(-1, 0, 0), (0, -1, 0), (0, 0, -1)]
    graph = agglomerate(fragments, np.full((*labels.shape, 3), 0.5, "f4"), offsets)
    apart, merged = (scores_of(Segmented(truth, graph).counts(one)) for one in (0.9, 0.1))
    assert (apart["normalised_run_length"], merged["normalised_run_length"]) == (1, 0)


def test_a_single_labelled_object_cannot_judge(tmp_path):
    truth = np.zeros((3, 4, 5), "u1")
    truth[1] = 7
    path = write_volume(tmp_path / "v.h5", truth=truth, everything=np.ones_like(truth))
    with pytest.raises(UserError, match="one segment for everything would score perfectly"):
        score(f"{path}:truth", f"{path}:everything", "fill")
