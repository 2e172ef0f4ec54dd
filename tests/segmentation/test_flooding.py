"""Flood filling, with an oracle in place of a network."""

import numpy as np
import pytest
from oracles import GEOMETRY, MIDDLE, NO, YES, cells, oracle, voi
from scipy import ndimage

from ffnflow.geometry import Box
from ffnflow.metrics.counts import Counts
from ffnflow.segmentation.agglomeration import graph_of_pairs, lookup_table
from ffnflow.segmentation.flooding import BLOCKED, Flood, intersect
from ffnflow.segmentation.regrowth import agreement, closest_approaches
from ffnflow.segmentation.seeds import find_seeds
from ffnflow.settings.ffn import FfnGeometry, Thresholds
from ffnflow.settings.segmentation import FloodSettings

PADDING = [(n, n) for n in MIDDLE]


def flood(labels, network=oracle, geometry=GEOMETRY, **settings):
    image = np.pad(labels, PADDING, mode="symmetric")[..., None].astype(np.float32)
    settings = FloodSettings(**{"min_segment_size": 1, **settings})
    return Flood(network, image, geometry, Thresholds(), settings)


def fill(labels, seeds, excluded=None, **options):
    blocked = np.zeros(labels.shape, bool) if excluded is None else excluded
    seeds = [tuple(seed) for seed in np.add(seeds, MIDDLE).tolist()]
    owners = np.where(np.pad(blocked, PADDING, constant_values=True), BLOCKED, 0)
    flooding, tally = flood(labels, **options), Counts()
    for seed in seeds:
        flooding.try_seed(seed, owners, owners.max() + 1, tally)
    return owners[Box.of_shape(labels.shape).shift(MIDDLE).slices], tally


def two_tubes():
    labels = np.full((6, 12, 40), 3)
    labels[:, :6, :20], labels[:, :6, 20:] = 1, 2
    return labels


@pytest.mark.parametrize("seed", range(3))
def test_an_oracle_recovers_the_true_objects_up_to_the_border(seed):
    labels, seeds = cells(seed)
    segments, tally = fill(labels, [*seeds, *seeds])
    assert (segments == labels).all()
    assert tally["seeds_taken"] == len(seeds)


def test_a_smaller_canvas_and_output_work_alike():
    labels, seeds = cells(0)
    geometry = FfnGeometry((7, 9, 11), (7, 7, 9), (5, 7, 7), (1, 2, 2))

    def cropped(image, canvas):
        assert canvas.shape == (7, 7, 9)
        return oracle(image, canvas)[1:-1, 1:-1, 2:-2]

    assert (fill(labels, seeds, network=cropped, geometry=geometry)[0] == labels).all()


def test_nothing_grows_into_or_through_excluded_voxels():
    labels = np.ones((6, 8, 40), int)
    excluded = np.zeros(labels.shape, bool)
    excluded[..., 15:23] = True
    segments, tally = fill(labels, [(3, 4, 2), (3, 4, 17)], excluded)
    assert (segments[..., :15] == 1).all() and not segments[..., 23:].any()
    assert (segments[excluded] == BLOCKED).all() and tally["seeds_excluded"] == 1


def test_each_filter_counts_what_it_dropped():
    def doubts_the_second(image, canvas):
        return oracle(image, canvas) - 9 * (image[MIDDLE] == 2)

    seeds = [(3, 3, 5), (3, 3, 30), (3, 9, 9), (3, 5, 9)]
    segments, tally = fill(two_tubes(), seeds, network=doubts_the_second, min_segment_size=721)
    assert (segments == (two_tubes() == 3)).all()
    fates = [tally[f"seeds_{fate}"] for fate in ("too_small", "lost", "taken")]
    assert (tally["seeds"], fates) == (4, [1, 1, 1])


@pytest.mark.parametrize("split_bias", [True, False])
def test_the_split_bias_keeps_a_refused_voxel_out(split_bias):
    def wavers(image, canvas):
        """It takes object 2 for part of 1, but only once it is next to it."""
        is_near = image[3, 4, 7, 0] == 2
        return np.where(image[..., 0] <= 1 + is_near, YES, NO)

    segments, _ = fill(two_tubes(), [(3, 3, 2)], network=wavers, split_bias=split_bias)
    assert (segments[two_tubes() == 1] == 1).all()
    assert segments[3, 3, 20] == (0 if split_bias else 1)


def test_consensus_undoes_a_planted_merge():
    def leaks_from_2_into_1(image, canvas):
        ids = image[..., 0]
        in_2 = ids[MIDDLE] == 2
        return np.where((ids == ids[MIDDLE]) | (in_2 & (ids == 1)), YES, NO)

    def sticks_to_its_object(image, canvas):
        """Once in 1, it keeps what the canvas already holds."""
        return np.maximum(leaks_from_2_into_1(image, canvas), np.where(canvas > 0, YES, NO))

    labels, options = two_tubes(), {"network": sticks_to_its_object, "split_bias": False}
    first, _ = fill(labels, [(3, 3, 30), (3, 9, 9)], **options)
    second, _ = fill(labels, [(3, 9, 9), (3, 3, 5), (3, 3, 30)], **options)
    assert voi(labels, first)[1] > 0.4
    assert voi(labels, intersect(first, second, 1)[0]) == pytest.approx((0, 0))


def test_an_intersection_keeps_only_what_the_first_segmented():
    first, second = np.array([[[1, 1, 1, 1, 1, 0, 0, -1]], [[2, 2, 0, 0, 3, 4, 4, -1]]], np.int32)
    pieces, dropped = intersect(first[None], second[None], 2)
    assert (pieces.ravel().tolist(), dropped) == ([1, 1, 2, 2, 0, 0, 0, -1], 1)


def scored_graph(labels, fragments, network=oracle):
    pairs, places = closest_approaches(fragments, (1, 1, 1), 2, range(3))
    grower = flood(labels, network)
    owners = np.pad(fragments.astype(np.int32), PADDING, constant_values=BLOCKED)
    before = owners.copy()
    boxes = [Box.around(tuple(place + MIDDLE), (25, 25, 25)) & grower.box for place in places]
    scores = [
        agreement(grower, owners, pair, box, (1, 1, 1))[0]
        for pair, box in zip(pairs, boxes, strict=True)
    ]
    assert (owners == before).all()
    return graph_of_pairs(fragments, pairs, np.array(scores), places)


def test_agglomeration_mends_a_planted_split():
    labels, _ = cells(1)
    fragments = np.where(np.arange(34) < 16, labels, labels + 7).astype(np.uint32)
    fragments[..., 16] = 0
    mended = lookup_table(scored_graph(labels, fragments), 0.8)[fragments]
    known = labels * (fragments != 0)
    assert voi(known, fragments)[0] > 0.3 and voi(known, mended) == pytest.approx((0, 0))


def test_growths_that_keep_changing_their_mind_merge_nothing():
    def forgets(image, canvas):
        result = oracle(image, canvas)
        result[:, :, 0] = NO  # and the split bias keeps it so
        return result

    labels = np.ones((6, 8, 30), int)
    fragments = (labels + (np.arange(30) >= 15)).astype(np.uint32)
    assert len(scored_graph(labels, fragments).merges) == 1
    assert len(scored_graph(labels, fragments, forgets).merges) == 0


@pytest.mark.parametrize("seed", range(3))
def test_closest_approaches_against_all_distances(seed):
    labels, _ = cells(seed, (9, 14, 17), 6)
    segments = labels * (ndimage.minimum_filter(labels, 2) == ndimage.maximum_filter(labels, 2))
    size = (3, 1, 1)
    away = {i: ndimage.distance_transform_edt(segments != i, size) for i in np.unique(segments)[1:]}
    pairs, places = closest_approaches(segments.astype(np.uint32), size, 6, range(3))
    found = {tuple(pair): tuple(at) for pair, at in zip(pairs.tolist(), places, strict=True)}
    gaps = {(a, b): (away[a] + away[b]).min() for a in away for b in away if a < b}
    assert {pair for pair, gap in gaps.items() if gap <= 2} <= found.keys()
    for (a, b), place in found.items():
        assert away[a][place] + away[b][place] <= gaps[a, b] + 2 * max(size)


def test_seeds_per_section_are_those_of_each_section_alone():
    image = np.random.default_rng(0).normal(size=(4, 30, 40))
    image[2] = 5
    seeds = find_seeds(image, (40, 4, 4), per_section=True)
    assert set(seeds[:, 0]) == {0, 1, 3}
    alone = find_seeds(image[3:], (40, 4, 4), per_section=True)
    assert seeds[seeds[:, 0] == 3, 1:].tolist() == alone[:, 1:].tolist()
