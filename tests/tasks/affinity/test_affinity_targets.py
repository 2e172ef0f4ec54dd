"""From volumes to the batches of an affinity run, and the loss on them."""

import contextlib
import itertools
from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit
from support import assert_same_arrays, blobs, write_volume

from ffnflow.errors import UserError
from ffnflow.geometry import Box
from ffnflow.settings.affinity import AffinityLoss, AffinityRun
from ffnflow.settings.cards import Scale
from ffnflow.settings.volumes import VolumeSource
from ffnflow.tasks.affinity.loss import affinity_loss
from ffnflow.tasks.affinity.stream import AffinityStream
from ffnflow.tasks.affinity.targets import affinities, affinity_mask, balanced, grow_boundary
from ffnflow.training.examples import Examples, Slots
from ffnflow.training.radam import RAdam
from ffnflow.volumes.normalised import NormalisedVolume


def whole_affinities(labels, offsets):
    return affinities(np.pad(labels, 9), offsets, Box.of_shape(labels.shape).shift((9, 9, 9)))


def test_targets_equal_gunpowders(data):
    with np.load(data / "reference/affinities.npz") as reference:
        labels, offsets = reference["labels"], list(map(tuple, reference["offsets"]))
        known = np.ones(labels.shape, bool)
        grown = grow_boundary(labels, known, 3, in_plane=True)
        assert (grown == reference["grown_3_in_plane"]).all()
        assert (grow_boundary(labels, known, 1, in_plane=False) == reference["grown_1"]).all()
        assert (whole_affinities(grown, offsets) == reference["affinities"]).all()


@pytest.mark.parametrize("seed", range(6))
def test_growing_boundaries_equals_a_search(seed):
    rng = np.random.default_rng(seed)
    ids, dtype = ([0, 2**63, 2**63 + 1], np.uint64) if seed % 2 else ([0, -4, 9], np.int8)
    labels, steps, in_plane = blobs(rng, (5, 11, 8), ids, dtype), seed % 3, seed > 2
    known, places = rng.random(labels.shape) < 0.8, np.indices(labels.shape).T
    expected = labels * known
    for p in np.ndindex(labels.shape):
        away = abs(places - p).T
        near = known & (away.sum(axis=0) <= steps) & ((away[0] == 0) | (not in_plane))
        expected[p] *= (labels[near] == labels[p]).all()
    assert (grow_boundary(labels, known, steps, in_plane) == expected).all()


def test_affinities_masks_and_weights_in_one_row():
    labels = np.array([[[2**63, 1, 1, 0, 0, 2**63, 2**63 + 1, 5]]], np.uint64)
    box, back = Box((0, 0, 1), (1, 1, 8)), [(0, 0, -1)]
    assert affinities(labels, back, box).ravel().tolist() == [0, 1, 0, 0, 0, 0, 0]
    assert affinity_mask(labels != 5, None, back, box).ravel().tolist() == [1, 1, 1, 1, 1, 1, 0]
    assert affinity_mask(labels != 5, labels != 0, back, box).ravel().tolist()[2:5] == [1, 0, 1]
    targets = np.arange(110) < np.array([20, 1])[:, None, None, None]
    mask = np.broadcast_to(np.arange(110) < 100, targets.shape)
    weights = balanced(targets, mask, 0.05, each=True)[:, 0, 0, [0, 99, 100]]
    np.testing.assert_allclose(weights, [[2.5, 0.625, 0], [10, 0.526, 0]], atol=1e-3)
    assert balanced(targets, mask, 0.05)[1, 0, 0, 0] == pytest.approx(0.5 / 0.105)


def test_a_patch_has_one_output_for_each_offset():
    neighborhood = {"shape": [1, 5, 9], "stride": [1, 2, 2]}
    model = AffinityRun(task="affinity", model={"neighborhood": neighborhood}).model
    assert model.offsets == list(itertools.product([0], [-2, 0, 2], [-4, -2, 0, 2, 4]))
    assert model.outputs == 15 and [model.offsets[i] for i in model.shortest] == [
        (0, -2, 0),
        (0, 0, -2),
    ]


def volume(path, row=(), **arrays):
    write_volume(path, (40, 4, 4), **arrays)
    source = VolumeSource(name=path.stem, **{key: f"{path}:{key}" for key in arrays}, **dict(row))
    return NormalisedVolume(source, [Scale(mean=0, stddev=1)])


def stream_of(volumes, batch_size=30, model=(), **settings):
    model = {"fov": (7, 9, 11), "pools": [], "kernels": [(1, 3, 3)], **dict(model)}
    run = AffinityRun(task="affinity", model=model, **settings)
    run = run.model_copy(update={"model": run.model.resolved()})
    examples = Examples({one.source.name: one for one in volumes}, [])
    return contextlib.closing(AffinityStream(run, examples, Slots(batch_size), True))


@pytest.fixture
def objects(tmp_path):
    labels = blobs(np.random.default_rng(0), (9, 30, 34), range(1, 9), np.uint8)
    return volume(tmp_path / "a.h5", image=labels, labels=labels)


def test_a_crop_has_the_targets_of_the_whole_volume(objects):
    labels = objects.labels(objects.label_box)
    offsets, plain = [(-2, 0, 0), (0, 1, 0), (0, 0, -1), (1, -6, 3)], {"permute": [], "reflect": []}
    grown = grow_boundary(labels, labels > 0, 2, in_plane=True)
    expected, inside = whole_affinities(grown, offsets), whole_affinities(labels > 0, offsets)
    model, loss = {"neighborhood": offsets}, {"grow_boundary": 2}
    with stream_of([objects], model=model, loss=loss, augment=plain) as stream:
        for example in stream.active:
            image, targets, weights = (np.moveaxis(a, -1, 0) for a in example.arrays)
            output = (..., *Box.around(example.center, (7, 5, 7)).slices)
            assert (image == labels[Box.around(example.center, (7, 9, 11)).slices]).all()
            assert (targets == expected[output]).all() and ((weights > 0) == inside[output]).all()


def test_deformed_targets_line_up_with_the_deformed_image(objects):
    elastic = {"jitter": (0, 1, 1), "rotation": (0, 360), "prob_slip": 0.3, "max_misalign": 2}
    with stream_of([objects], augment={"elastic": elastic}, loss={"grow_boundary": 0}) as stream:
        image, targets, weights = stream.next()
    here, before = image[:, :, 2:-2, 2:-2, 0], image[:, :, 2:-2, 1:-3, 0]
    unmixed = (abs(here - here.round()) < 1e-4) & (abs(before - before.round()) < 1e-4)
    same, counted = here.round() == before.round(), unmixed & (weights[..., 2] > 0)
    assert (targets[..., 2] == same)[counted].mean() > 0.999
    cut = (targets[..., 2] == 0) & (weights[..., 2] > 0)
    assert cut.sum() > 10 and (abs(here - before)[cut] > 1e-4).mean() > 0.9


def test_targets_are_made_after_mirrors_and_swaps(objects):
    settings = {"augment": {"permute": ["y", "x"]}, "loss": {"grow_boundary": 0}}
    with stream_of([objects], **settings) as stream:
        image, targets, _ = stream.next()
    assert (targets[..., 1] == (image[:, :, 2:-2, 2:-2, 0] == image[:, :, 1:-3, 2:-2, 0])).all()
    assert (targets[..., 2] == (image[:, :, 2:-2, 2:-2, 0] == image[:, :, 2:-2, 1:-3, 0])).all()


@pytest.mark.parametrize(("pad", "margin"), [(0, 4), (1, 3), ("unlimited", 2)])
def test_places_are_all_that_the_padding_and_the_anchor_allow(objects, pad, margin):
    with stream_of([objects], 400, sampling={"pad": pad, "pad_mode": "constant"}) as stream:
        z, y, _ = map(set, zip(*(example.center for example in stream.active), strict=True))
        assert (z, y) == ({3, 4, 5}, set(range(margin, 30 - margin)))
        assert (stream.next().image == 0).any() == bool(pad)


def test_volumes_are_drawn_by_their_odds_and_places_by_their_labels(objects, tmp_path):
    labels = np.zeros((20, 60, 60), np.uint8)
    labels[:, :20] = 1
    sparse = volume(tmp_path / "b.h5", image=labels, labels=labels)
    sampling = {"probabilities": {"b": 3}, "min_labelled": 0.7}
    with stream_of([objects, sparse], 300, sampling=sampling, loss={"grow_boundary": 0}) as stream:
        drawn = Counter(example.volume.source.name for example in stream.active)
        assert drawn["a"] == pytest.approx(75, abs=25)
        assert min((example.labels > 0).mean() for example in stream.active) == 0.8


def test_the_foreground_comes_from_its_own_array_and_is_not_eroded(tmp_path):
    labels = blobs(np.random.default_rng(0), (9, 30, 34), range(1, 9), np.uint8)
    own = volume(tmp_path / "a.h5", image=labels, labels=labels, foreground=labels > 4)
    with stream_of([own], model={"foreground": True}) as stream:
        image, targets, _ = stream.next()
    assert (targets[..., 3] == (image[:, :, 2:-2, 2:-2, 0] > 4)).all()


def test_loaders_change_nothing(objects):
    augment, batches = {"elastic": {"jitter": 0.5, "rotation": (0, 90)}, "noise": {}}, []
    for backend in ({}, {"loaders": 4, "prefetch": 3}):
        with stream_of([objects], 3, augment=augment, backend=backend) as stream:
            for _ in range(4):
                stream.feed(stream.next().targets)
            batches.append(stream.next()._asdict())
    assert_same_arrays(*batches)


def test_a_loaders_error_reaches_the_loop_with_its_cause(tmp_path):
    labels = np.zeros((9, 30, 34), np.uint8)
    empty = volume(tmp_path / "a.h5", image=labels, labels=labels)
    settings = {"sampling": {"min_labelled": 0.5}, "backend": {"loaders": 2}}
    with (
        stream_of([empty], 1, **settings) as stream,
        pytest.raises(UserError, match="min_labelled"),
    ):
        stream.next()


@pytest.mark.parametrize("name", ["mse", "bce"])
def test_the_loss_matches_its_formula(name):
    rng, shape = np.random.default_rng(0), (2, 3, 4, 5, 4)
    x, t = rng.normal(size=shape).astype("f4"), rng.integers(2, size=shape, dtype=np.uint8)
    w = (rng.uniform(1, 3, shape) * (rng.random(shape) < 0.7)).astype("f4")
    errors = w * (
        (expit(x) - t) ** 2 if name == "mse" else -np.log(np.where(t, expit(x), expit(-x)))
    )
    parts = [
        errors[part].sum() / np.count_nonzero(w[part]) for part in (np.s_[..., :3], np.s_[..., 3])
    ]
    settings = AffinityLoss(name=name, affinity_weight=2, foreground_weight=5)
    ours = [float(affinity_loss(settings, foreground, x, t, w)) for foreground in (True, False)]
    whole = errors.sum() / np.count_nonzero(w)
    assert ours == pytest.approx([2 * parts[0] + 5 * parts[1], 2 * whole], 1e-5)


def test_radam_follows_the_papers_algorithm():
    variable, expected, m, v = keras.Variable(np.ones(3, "f4")), np.ones(3), 0, 0
    optimizer, limit = RAdam(0.1, 0.9, 0.999, 1e-8), 2 / 0.001 - 1
    for t, g in enumerate(np.random.default_rng(0).normal(size=(12, 3)), 1):
        optimizer.apply([tf.constant(g, tf.float32)], [variable])
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        step, rho = m / (1 - 0.9**t), limit - 2 * t * 0.999**t / (1 - 0.999**t)
        if rho > 5:
            r = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)) ** 0.5
            step = step * r * ((1 - 0.999**t) / v) ** 0.5
        expected -= 0.1 * step
        np.testing.assert_allclose(variable.numpy(), expected, rtol=1e-5)
