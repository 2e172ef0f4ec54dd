"""The learnt merge score: its sums, its trees, and what it gains."""

import numpy as np
import pytest
from scipy import ndimage, sparse
from sklearn.ensemble import HistGradientBoostingClassifier
from support import blobs

from ffnflow.artifacts.documents import write_json
from ffnflow.artifacts.models import read_trees
from ffnflow.errors import UserError
from ffnflow.metrics.overlaps import Overlaps, segmentation_scores
from ffnflow.segmentation.agglomeration import merge_by_mean, segments_of
from ffnflow.segmentation.contacts import BIN_BOUNDS, contacts
from ffnflow.segmentation.learnt_merging import Labelled, _answers, learn_trees, merge_by_trees
from ffnflow.segmentation.merge_features import ContactFeatures
from ffnflow.segmentation.regions import Regions, bodies_of
from ffnflow.segmentation.trees import probabilities_by, trees_of
from ffnflow.settings.trees import FEATURES, Trees

OFFSETS, SIZE = [(-1, 0, 0), (0, -1, 0), (0, 0, -1)], (30, 10, 10)
STUMP = {"bias": 0, "roots": [0], "feature": [0] * 3, "value": [0.5, -2, 2]}
STUMP |= {"left": [1, 0, 0], "right": [2, 0, 0]}


def described(fragments, nearest):
    bodies = bodies_of(fragments, nearest, grey=np.indices(fragments.shape, "f4")[2])
    return contacts(fragments, nearest, OFFSETS, with_histograms=True), bodies


@pytest.mark.parametrize("seed", range(3))
def test_merged_sums_equal_those_of_the_merged_voxels(seed):
    rng = np.random.default_rng(seed)
    fragments = np.unique(blobs(rng, (9, 12, 15), range(40)), return_inverse=True)[1]
    nearest = rng.random((9, 12, 15, 3), np.float32)
    regions = Regions.of_fragments(*described(fragments, nearest))
    groups = regions.groups(rng.choice(len(regions.ends), 12))
    merged, wanted = (
        regions.merged(groups),
        Regions.of_fragments(*described(groups[fragments], nearest)),
    )
    order = np.lexsort(wanted.ends.T[::-1])
    np.testing.assert_array_equal(merged.ends, wanted.ends[order])
    np.testing.assert_allclose(merged.bodies, wanted.bodies)
    unplaced = [0, *range(4, 20)]  # a contact's place is that of one voxel of each edge
    np.testing.assert_allclose(merged.contacts[:, unplaced], wanted.contacts[order][:, unplaced])
    assert (np.sort(groups[regions.ends[merged.witnesses]]) == np.sort(merged.ends)).all()


def test_the_features_of_two_boxes_by_hand():
    """Saved models depend on these."""
    fragments, nearest = np.ones((2, 3, 12), np.uint32), np.full((2, 3, 12, 3), 0.9, np.float32)
    fragments[..., 4:], nearest[0, :, 4, 2], nearest[1, :, 4, 2] = 2, 0.2, 0.6
    [found] = ContactFeatures(Regions.of_fragments(*described(fragments, nearest)), SIZE)[:]
    above = [np.mean(np.array([0.2, 0.6]) > bound) for bound in BIN_BOUNDS]
    spread = np.sqrt((0.175**2 + 0.2**2) / 2)
    of_contact = [0.4, spread, np.log(6), 0, 0.4, (3 * 0.825 + 0.4) / 7, *above, *np.log([7, 4, 1])]

    def of_box(width, inside, grey, to_contact):
        variances = np.array([9 / 4, 2 / 3, (width**2 - 1) / 12]) + 1
        tip = abs(to_contact[variances.argmax()]) / np.linalg.norm(to_contact)
        distance = np.log1p(np.sqrt(np.sum(np.square(to_contact) / variances)))
        shape = np.log([6 * width, *sorted(variances), variances[0]])
        return [*shape, inside, tip, distance, 1, 1, 0, 0.4, grey, np.arange(width).std()]

    small, large = np.array([1.5, -1, 2.5]), np.array([1.5, -1, -3.5])  # to the voxel 1, 0, 4
    cosine = small @ large / np.linalg.norm(small) / np.linalg.norm(large)
    wanted = [*of_contact, *of_box(4, 0.9, 1.5, small), *of_box(8, 0.9 - 0.5 / 24, 7.5, large)]
    wanted += [0, cosine, 6, np.arange(8).std() - np.arange(4).std()]
    assert len(wanted) == FEATURES
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_stored_trees_give_scikit_learns_probabilities():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(2000, FEATURES)).astype(np.float32)
    answers = features[:, 3] * features[:, 40] + rng.normal(size=2000) > 0.5
    classifier = HistGradientBoostingClassifier(max_iter=10).fit(features[:1000], answers[:1000])
    stored = Trees.model_validate_json(trees_of(classifier).model_dump_json())
    np.testing.assert_allclose(
        probabilities_by(stored)(features), classifier.predict_proba(features)[:, 1]
    )


@pytest.mark.parametrize(
    "damage",
    [
        {"left": [3, 0, 0]},
        {"left": [1, 1, 0]},
        {"feature": [99, 0, 0]},
        {"roots": [3]},
        {"value": [1]},
    ],
)
def test_damaged_trees_are_refused(tmp_path, damage):
    write_json(tmp_path / "merging.json", "merge score", STUMP | damage)
    with pytest.raises(UserError, match=r"merging\.json: .* the file is damaged"):
        read_trees(tmp_path / "merging.json")


def test_a_speck_joins_one_neighbour_and_seams_merge_first():
    fragments = np.array([[[1, 1, 1, 2, 3, 3, 3, 4]]], np.uint32)
    edges, bodies = described(fragments, np.full((1, 1, 8, 3), 0.9, np.float32))
    edges.sums[2] = 1.001
    merges, scores = merge_by_trees(edges, bodies, Trees(**STUMP), SIZE)
    assert merges.tolist() == [[3, 4], [1, 2], [2, 3]]
    np.testing.assert_allclose(scores, [1.001, 0.8808, 0.8808], atol=1e-4)


@pytest.mark.parametrize(
    ("border", "affinity", "score"), [(70, 0.6, 0.8808), (80, 0.6, 0.36), (80, 0.945, 0.8808)]
)
def test_two_large_regions_need_a_high_affinity(border, affinity, score):
    fragments = np.ones((40, 50, 200), np.uint32)
    fragments[..., border:] = 2
    edges, bodies = described(fragments, np.full((40, 50, 200, 3), affinity, np.float32))
    _, scores = merge_by_trees(edges, bodies, Trees(**STUMP), SIZE)
    np.testing.assert_allclose(scores, [score], atol=1e-4)


def misleading_volume(seed):
    """Its affinities along z are low within objects, and high between them."""
    rng, shape = np.random.default_rng(seed), (12, 48, 60)
    centres = np.zeros(shape, int)
    centres[tuple(rng.integers(shape, size=(30, 3)).T)] = np.arange(1, 31)
    truth = centres[tuple(ndimage.distance_transform_edt(centres == 0, return_indices=True)[1])]
    pieces = np.ravel_multi_index(tuple(np.indices(shape) // 6), (2, 8, 10))
    fragments = np.unique(truth * 1000 + pieces, return_inverse=True)[1] + 1
    same = np.stack([truth == np.roll(truth, 1, axis) for axis in range(3)], axis=-1)
    nearest = (0.25 + 0.5 * (same ^ [True, False, False])).astype(np.float32)
    return truth, fragments, nearest + rng.uniform(-0.2, 0.2, nearest.shape).astype(np.float32)


def labelled(truth, fragments, nearest):
    overlaps = sparse.csr_array((np.ones(truth.size), (fragments.ravel(), truth.ravel())))
    return Labelled(Regions.of_fragments(*described(fragments, nearest)), overlaps, SIZE)


def test_the_score_learns_what_the_mean_affinity_cannot():
    trees = learn_trees([labelled(*misleading_volume(0))])
    truth, fragments, nearest = misleading_volume(1)
    edges, bodies = described(fragments, nearest)

    def voi(merges, threshold):
        segments = segments_of(fragments.max(), merges, threshold)[fragments]
        return segmentation_scores(Overlaps.of(truth, segments).counts())["voi"]

    learnt, by_mean = merge_by_trees(edges, bodies, trees, SIZE), merge_by_mean(edges)
    assert voi(learnt, 0.5) < 0.1 < 0.5 < min(voi(by_mean, t) for t in np.linspace(0.1, 0.9, 9))
    assert (np.diff(learnt[1]) <= 0).all() and len(learnt[0]) < fragments.max()


def test_sections_with_ids_of_their_own_judge_only_the_contacts_that_they_show():
    truth, fragments, nearest = misleading_volume(0)
    regions, painted = labelled(truth, fragments, nearest).regions, [2, 5, 9]
    columns = np.stack([31 * n + (truth[z] + 7 * n) % 30 + 1 for n, z in enumerate(painted)])
    pairs = fragments[painted].ravel(), columns.ravel()
    overlaps = sparse.csr_array((np.ones(columns.size), pairs), (fragments.max() + 1, 93))
    is_judged, is_one = _answers(overlaps, len(painted), regions)
    objects = np.zeros(fragments.max() + 1, int)
    objects[fragments] = truth
    a, b = objects[regions.ends].T
    is_shown = np.any([np.isin(regions.ends, fragments[z]).all(axis=1) for z in painted], axis=0)
    assert (is_one == (a == b) & is_judged).all() and not is_judged[~is_shown].any()
    assert is_judged[is_shown].mean() > 0.5 and is_one.any()


def test_too_few_contacts_teach_nothing():
    truth, fragments, nearest = (array[:3, :9, :9] for array in misleading_volume(0))
    fragments = np.unique(fragments, return_inverse=True)[1] + 1
    assert learn_trees([labelled(truth, fragments, nearest)]) is None
