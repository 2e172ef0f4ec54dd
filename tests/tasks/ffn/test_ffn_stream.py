import itertools
from contextlib import closing

import numpy as np
import pytest
from support import assert_same_arrays, write_volume

from ffnflow.artifacts.statistics import measure
from ffnflow.metrics.counts import Counts
from ffnflow.metrics.patches import count_patch, patch_scores
from ffnflow.sampling.moves import best_of_faces, grid_offsets
from ffnflow.settings.ffn import FfnGeometry, FfnRun
from ffnflow.settings.volumes import VolumeSource
from ffnflow.tasks.ffn.stream import CanvasStream
from ffnflow.training.examples import Examples, Slots

CENTER = (12, 14, 16)
ONE_SLOT = Slots(1)


def stream_on(
    folder, raw, labels, slots=ONE_SLOT, training=True, centers=(CENTER,), row=(), **settings
):
    path = write_volume(folder / f"{len(list(folder.iterdir()))}.h5", raw=raw, labels=labels)
    source = VolumeSource(
        name="v", image=f"{path}:raw", labels=f"{path}:labels", mean=0, stddev=1, **dict(row)
    )
    examples = Examples({"v": measure(source).open()}, [("v", c) for c in centers])
    run = FfnRun(**{"model": {"fov": [5, 7, 7], "deltas": [1, 2, 2]}} | settings)
    return closing(CanvasStream(run, examples, slots, training))


def oracle(batch):
    return np.where(batch.inside, np.log(19), -np.log(19))


def geometry(deltas, moves=1):
    return FfnGeometry((9, 9, 9), (9, 9, 9), (9, 9, 9), deltas, moves)


def test_grid_offsets():
    offsets = grid_offsets(geometry((1, 2, 3)))
    assert offsets[:4] == [(0, 0, 0), (-1, -2, -3), (0, -2, -3), (1, -2, -3)]
    assert len(set(offsets)) == 27
    assert len(grid_offsets(geometry((0, 2, 2)))) == 9
    far = grid_offsets(geometry((1, 2, 3), moves=2), np.random.default_rng(0))
    assert len(set(far)) == 125 and far[0] == (0, 0, 0)
    assert set(far[:27]) == set(offsets) and far[:27] != offsets


@pytest.mark.parametrize("seed", range(5))
def test_best_of_faces_equals_a_search(seed):
    rng = np.random.default_rng(seed)
    canvas, center, deltas = (
        rng.random((9, 11, 13)),
        (4, 5, 7),
        tuple(rng.permutation(4)[:3].tolist()),
    )
    box = list(
        itertools.product(*(range(c - d, c + d + 1) for c, d in zip(center, deltas, strict=True)))
    )
    best = [
        max(
            (at for at in box if at[axis] == center[axis] + side * deltas[axis]),
            key=canvas.__getitem__,
        )
        for axis in range(3)
        for side in (-1, 1)
        if deltas[axis]
    ]
    expected = sorted(
        (at for at in best if canvas[at] >= 0.9), key=canvas.__getitem__, reverse=True
    )
    assert best_of_faces(canvas, center, deltas, 0.9) == expected


@pytest.mark.parametrize(
    ("sampling", "training", "passes"),
    [
        ({}, True, 3),
        ({"max_passes": 2}, True, 2),
        ({"max_passes": 2}, False, 3),
        ({"fov_moves": 2}, True, 5),
        ({"policy": "max_pred_moves"}, True, 5),
    ],
)
def test_the_fov_follows_a_thin_line(tmp_path, sampling, training, passes):
    labels = np.ones((25, 29, 33), np.uint8)
    labels[12, 14, :] = 2
    with stream_on(tmp_path, labels, labels, training=training, sampling=sampling) as stream:
        while not stream.finished:
            stream.feed(oracle(stream.next()))
        counts = stream.finished[0].counts
    assert counts["fov_passes"] == passes
    assert counts["fp"] == 0 and (counts["fn"] == 0) == (passes > 2)


@pytest.mark.parametrize(
    ("voxel_size", "orientations"), [((8, 8, 8), 48), ((30, 6, 6), 16), ((9, 6, 3), 8)]
)
def test_image_target_and_weights_turn_together(tmp_path, voxel_size, orientations):
    labels = np.ones((25, 29, 33), np.uint8)
    labels[:, :, ::23] = 4  # beyond the patch; a wider stretch of one grey value would be blank
    labels[CENTER], labels[13, 16, 19], labels[11, 14, 18] = 2, 2, 3
    row = {"voxel_size": voxel_size, "ignore_ids": [3]}
    settings = {"model": {"fov": 7, "deltas": 1}, "sampling": {"max_passes": 1}}
    seen = set()
    with stream_on(tmp_path, labels, labels, Slots(20), row=row, **settings) as stream:
        for _ in range(25):
            batch = stream.next()
            np.testing.assert_array_equal(batch.inside, batch.image == 2)
            np.testing.assert_array_equal(batch.weights == 0, batch.image == 3)
            seen.update(image.tobytes() for image in batch.image)
            stream.feed(oracle(batch))
    assert len(seen) == orientations


@pytest.mark.parametrize("policy", ["fixed", "max_pred_moves"])
def test_batches_depend_neither_on_workers_nor_on_restarts(tmp_path, policy):
    rng = np.random.default_rng(0)
    raw, labels = rng.random((25, 29, 33)), rng.integers(1, 4, (25, 29, 33))
    options = {"centers": [(12, 14, 10 + i) for i in range(7)], "sampling": {"policy": policy}}

    def advance(stream, steps):
        for _ in range(steps):
            stream.feed(oracle(batch := stream.next()) + batch.image)
        return stream.next()._asdict()

    with stream_on(tmp_path, raw, labels, Slots(4), **options) as whole:
        expected = advance(whole, 90)
    with stream_on(tmp_path, raw, labels, Slots(2, 1, 2), **options) as first:
        advance(first, 41)
        state = first.state()
    with stream_on(tmp_path, raw, labels, Slots(2, 1, 2), **options) as second:
        second.restore(state)
        assert_same_arrays(advance(second, 49), {name: a[2:] for name, a in expected.items()})
        assert second.finished


def test_evaluation_takes_each_example_once_and_as_it_is(tmp_path):
    raw = np.random.default_rng(0).random((25, 29, 33)).astype("f4")
    centers = [(12, 14, 10 + i) for i in range(7)]
    with stream_on(tmp_path, raw, np.ones(raw.shape, int), Slots(3), False, centers) as stream:
        np.testing.assert_array_equal(stream.next().image[1, ..., 0], raw[10:15, 11:18, 8:15])
        while batch := stream.next():
            stream.feed(oracle(batch))
        assert sorted(example.index for example in stream.finished) == list(range(7))


def test_an_error_in_the_loader_thread_reaches_the_loop(tmp_path):
    ones = np.ones((25, 29, 33), np.uint8)
    with (
        stream_on(tmp_path, ones, ones, centers=[CENTER, (1, 2)]) as stream,
        pytest.raises(IndexError),
    ):
        for _ in range(30):
            stream.feed(oracle(stream.next()))


def test_patch_scores_equal_their_definitions():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (5, 6, 7)).astype("f4")
    inside, known = rng.random((2, 5, 6, 7)) < [[[[0.4]]], [[[0.8]]]]
    p, truth = 1 / (1 + np.exp(-logits[known])), inside[known]
    target = np.where(truth, 0.95, 0.05)

    def f1(predicted):
        precision, recall = truth[predicted].mean(), predicted[truth].mean()
        return 2 * precision * recall / (precision + recall)

    assert patch_scores(count_patch(logits, inside, known)) == pytest.approx(
        {
            "precision": truth[p >= 0.9].mean(),
            "recall": (p >= 0.9)[truth].mean(),
            "f1": f1(p >= 0.9),
            "f1_at_half": f1(p >= 0.5),
            "baseline_f1": f1(p >= 0),
            "accuracy": ((p >= 0.9) == truth).mean(),
            "specificity": (p < 0.9)[~truth].mean(),
            "patch_loss": -(target * np.log(p) + (1 - target) * np.log(1 - p)).mean(),
            "masked_voxel_fraction": 1 - known.mean(),
            "patches": 1,
        },
        rel=1e-4,
    )
    assert set(patch_scores(Counts()).values()) == {0}
