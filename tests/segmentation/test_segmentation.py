"""From affinities to segments, and from segments to scores."""

import itertools
import json

import h5py
import numpy as np
import pytest
from oracles import agglomerate
from skimage.measure import label
from skimage.metrics import variation_of_information
from support import blobs, ffnflow, write_volume

from ffnflow.errors import UserError
from ffnflow.evaluation.score import score
from ffnflow.geometry import Box
from ffnflow.metrics.overlaps import Overlaps, segmentation_scores
from ffnflow.segmentation.agglomeration import lookup_table
from ffnflow.segmentation.filling import NearestSegment
from ffnflow.segmentation.fragments import find_fragments, mutex_segments
from ffnflow.tasks.affinity.targets import affinities, grow_boundary


def scores_of(truth, segmentation):
    return segmentation_scores(Overlaps.of(truth, segmentation).counts())


def rooms(rng):
    """Boxes of unequal sizes, of which some neighbours are one object."""
    ids = label(rng.integers(1, 5, (2, 3, 4)), connectivity=1)
    return ids[np.ix_(*(np.repeat(range(n), rng.integers(6, 10, n)) for n in ids.shape))]


@pytest.mark.parametrize("per_section", [False, True])
@pytest.mark.parametrize("method", ["watershed", "mutex"])
@pytest.mark.parametrize("sign", [-1, 1])
def test_labels_to_affinities_to_labels(sign, method, per_section):
    labels = rooms(np.random.default_rng(sign + 1))
    grown = grow_boundary(labels, labels > 0, 1, in_plane=per_section)
    offsets = [tuple(sign * n * axis) for n in (1, 3) for axis in np.eye(3, dtype=int)]
    box = Box.of_shape(labels.shape).shift((3, 3, 3))
    exact = np.moveaxis(affinities(np.pad(grown, 3, "edge"), offsets, box), 0, -1)
    predicted = (0.05 + 0.9 * exact).astype(np.float32)
    seeds = mutex_segments(predicted, offsets, [0, 1, 2]) if method == "mutex" else None
    fragments = find_fragments(predicted[..., :3], (2, 1, 1), per_section, 1, seeds)
    graph = agglomerate(fragments, predicted[..., :3], offsets[:3])
    segments = lookup_table(graph, 0.2)[fragments]
    assert segments.all() and scores_of(grown, segments)["voi"] < 1e-9
    assert (fragments[0].max() < fragments[1].min()) == per_section


@pytest.mark.parametrize("value", [0, 1])
def test_uniform_affinities_give_one_fragment(value):
    assert (find_fragments(np.full((3, 4, 5, 3), value, "f4"), (1, 1, 1), False, 2) == 1).all()


@pytest.mark.parametrize("seed", range(5))
def test_agglomeration_equals_recounting_after_each_merge(seed):
    rng = np.random.default_rng(seed)
    fragments, offsets = blobs(rng, (4, 7, 9), range(14)), [(-1, 0, 0), (0, 1, 0), (0, 0, -2)]
    values = rng.random((*fragments.shape, 3)).astype("f4")
    graph, segments = agglomerate(fragments, values, offsets), fragments.copy()
    for merge_score in graph.merge_scores:
        contacts = {}
        for p, (c, offset) in itertools.product(np.ndindex(segments.shape), enumerate(offsets)):
            q = tuple(np.add(p, offset))
            if Box.of_shape(segments.shape).covers(Box.around(q, (1, 1, 1))):
                contacts.setdefault(frozenset((segments[p], segments[q])), []).append(values[p][c])
        means = {pair: np.mean(v) for pair, v in contacts.items() if len(pair - {0}) == 2}
        a, b = max(means, key=means.get)
        assert merge_score == pytest.approx(max(means.values()), abs=1e-6)
        segments[segments == a] = b
        ours = lookup_table(graph, merge_score - 1e-9)[fragments]
        assert scores_of(segments, ours)["voi"] < 1e-9 and ((ours == 0) == (fragments == 0)).all()
    assert len(np.unique(segments[segments != 0])) == 1


@pytest.mark.parametrize("seed", range(4))
def test_scores_equal_pair_counts_and_scikit_image(tmp_path, seed):
    rng = np.random.default_rng(seed)
    small = [blobs(rng, (5, 9, 7), range(n)) for n in (4, 6)]
    truth, segments = (np.where(a, a + np.uint64(2**63), 0) for a in small)
    path = write_volume(tmp_path / "v.h5", truth=truth, segments=segments)
    ours = score(f"{path}:truth", f"{path}:segments", "segment", block=(2, 4, 3))
    t, s = (array[small[0] != 0] for array in small)
    assert [ours["voi_split"], ours["voi_merge"]] == pytest.approx(variation_of_information(t, s))
    same_t, same_s = t[:, None] == t, s[:, None] == s
    precision, recall = same_t[same_s].mean(), same_s[same_t].mean()
    assert ours["adapted_rand_error"] == pytest.approx(1 - 2 / (1 / precision + 1 / recall))
    assert ours["coverage"] == (s != 0).mean()


def test_a_split_and_a_merge_move_their_own_terms_and_empty_never_wins(tmp_path):
    truth = np.repeat([1, 2], 4).reshape(2, 2, 2)
    cases = {
        "split": np.repeat([1, 2, 3, 3], 2),
        "merge": np.ones(8, int),
        "empty": np.zeros(8, int),
    }
    path = write_volume(
        tmp_path / "v.h5", truth=truth, **{k: v.reshape(2, 2, 2) for k, v in cases.items()}
    )
    for way in ("fill", "exclude", "segment"):
        found = {name: [*score(f"{path}:truth", f"{path}:{name}", way).values()] for name in cases}
        assert found["split"][:2] == [0.5, 0] and found["merge"][:2] == [0, 1]
        assert found["empty"] == [*found["merge"][:3], 0]


@pytest.mark.parametrize("seed", range(4))
def test_filling_by_blocks_finds_a_nearest_segment(seed):
    rng, size = np.random.default_rng(seed), (3.1, 1, 1.3)
    labels = blobs(rng, (6, 13, 17), [*[0] * 10**seed, 1, 2, 3])
    labels[0, 0, 0] = 4
    nearest = NearestSegment(
        lambda box: labels[box.slices], Box.of_shape(labels.shape), (2, 5, 4), size
    )
    points = np.argwhere(labels == 0)
    for point, found in zip(points, nearest(points), strict=True):
        distances = np.linalg.norm((np.indices(labels.shape).T - point) * size, axis=-1).T
        assert distances[labels == found].min() == pytest.approx(distances[labels != 0].min())


@pytest.mark.parametrize(
    ("way", "expected", "tolerance"),
    [
        ("fill", [0.981, 0.722], 5e-3),
        ("exclude", [0.6126, 0.2632, 0.0557], 1e-4),
        ("segment", [0.8987, 0.9184, 0.1574], 1e-4),
    ],
)
@pytest.mark.slow
def test_the_published_segmentation_has_its_known_scores(data, way, expected, tolerance):
    paths = (
        data / "fib25/training_sample2.h5:labels",
        data / "fib25_model/published_segmentation.h5",
    )
    scores = json.loads(ffnflow("score", *paths, "--unsegmented", way, "--json"))
    assert [*scores.values()][: len(expected)] == pytest.approx(expected, abs=tolerance)
    assert scores["coverage"] == pytest.approx(1 - 0.1125, abs=1e-4)


def test_volumes_of_two_shapes_are_placed_by_their_offsets_or_refused(tmp_path):
    labels = blobs(np.random.default_rng(0), (6, 9, 8), range(1, 9))
    path = write_volume(tmp_path / "v.h5", whole=labels, part=labels[2:5, 1:, :6], raw=labels / 2)
    with h5py.File(path, "a") as file:
        file["whole"].attrs["offset"] = 0, 0, 0  # as `segment` writes it
    with pytest.raises(UserError, match=r"is 3×8×6 and .* is 6×9×8"):
        score(f"{path}:part", f"{path}:whole", "fill")
    with pytest.raises(UserError, match="labels must be integers"):
        score(f"{path}:whole", f"{path}:raw", "fill")
    placed = write_volume(tmp_path / "placed.h5", part=labels[2:5, 1:, :6])
    with h5py.File(placed, "a") as file:
        file["part"].attrs["offset"] = 20, 10, 0
    for pair in itertools.permutations([str(placed), f"{path}:whole"]):
        assert [*score(*pair, "fill").values()] == pytest.approx([0, 0, 0, 1], abs=1e-9)
