"""What a mask run learns from: its centres, and the patches around them."""

import contextlib
import logging
from collections import Counter

import h5py
import numpy as np
import pytest
from scipy import ndimage
from support import PREPARE, blobs, write_volume

from ffnflow.errors import UserError
from ffnflow.sampling.classes import near_mask
from ffnflow.settings.cards import Scale
from ffnflow.settings.mask import MaskRun
from ffnflow.settings.volumes import VolumeSource
from ffnflow.tasks.mask.stream import MaskStream
from ffnflow.training.examples import Examples, Slots
from ffnflow.training.records import ShardedRecords
from ffnflow.volumes.normalised import NormalisedVolume


def volume(path, ignore_ids=(), **arrays):
    write_volume(path, **arrays)
    keys = {key: f"{path}:{key}" for key in arrays}
    source = VolumeSource(name=path.stem, ignore_ids=ignore_ids, **keys)
    return NormalisedVolume(source, [Scale(mean=0, stddev=1)])


def first_batch(volumes, records, size, model, **augment):
    run = MaskRun(task="mask", model={"encoder": [[2]], **model}, augment=augment).resolved()
    with contextlib.closing(MaskStream(run, Examples(volumes, records), Slots(size), True)) as s:
        return s.next()


@pytest.mark.parametrize(
    ("fov", "label_size"),
    [((3, 21, 21), (3, 21, 21)), ((4, 20, 26), (2, 14, 18)), ((4, 20, 20), (3, 15, 15))],
)
def test_a_marked_voxel_stays_aligned_under_rotation_and_flips(tmp_path, fov, label_size):
    mark = np.zeros((9, 50, 60), np.uint8)
    mark[4, 27, 33] = 1
    marked = volume(tmp_path / "a.h5", image=mark, labels=mark, weights=1 + 6 * mark)
    model = {"fov": fov, "label_size": label_size}
    batch = first_batch({"a": marked}, [("a", (4, 25, 30))], 60, model, rotation=True)
    assert batch.targets.shape == (60, *label_size)
    assert (batch.weights == 1 + 6 * batch.targets).all()
    places = set()
    for image, labels in zip(batch.image[..., 0], batch.targets, strict=True):
        for place in np.argwhere(labels) + np.subtract(fov, label_size) // 2:
            assert image[tuple(place)] >= 0.25  # the least share of the nearest of four pixels
            places.add(tuple(place))
    assert len(places) > 16  # more than flips alone give


def test_each_example_takes_its_own_volumes_weights_and_ignores_unpainted_voxels(tmp_path):
    rng, shape = np.random.default_rng(0), (5, 12, 14)
    labels = rng.choice([0, 1, 999], shape).astype(np.uint16)
    weights = {name: rng.uniform(1, 2, shape).astype("f4") for name in "ab"}
    volumes = {
        name: volume(tmp_path / f"{name}.h5", [999], image=labels, labels=labels, weights=own)
        for name, own in weights.items()
    }
    model = {"fov": (3, 7, 9), "label_size": (1, 3, 5)}
    batch = first_batch(volumes, [(name, (2, 6, 7)) for name in "bab"], 3, model, reflect=[])
    middle = np.s_[2:3, 5:8, 5:10]
    for name, found in zip("bab", batch.weights, strict=True):
        assert (found == (weights[name] * (labels != 999))[middle]).all()
    assert (batch.targets == (labels[middle] == 1)).all()


def centres(project, ranks=1):
    project.do("compute_partitions")
    if ranks > 1:
        project.command("coordinates", ranks=ranks)
    else:
        project.do("build_coordinates")
    [manifest] = project.folder.glob("results/coordinates/*/manifest.json")
    records = ShardedRecords.of_manifest(manifest, cached_shards=1)
    return [records[i] for i in range(len(records))]


def test_centres_are_balanced_over_the_known_classes(masks, tissue):
    with h5py.File(tissue) as file:
        classes = file["classes"][:]
    assert Counter(classes[at] for _, at in centres(masks)) == {0: 40, 1: 40, 2: 40}
    masks.set(volumes__0__ignore_ids=[1])
    assert Counter(classes[at] for _, at in centres(masks)) == {0: 40, 2: 40}


def dilated(mask, radius):
    z, y, x = np.ogrid[tuple(slice(-r, r + 1) for r in radius)]
    return ndimage.binary_dilation(mask, abs(y) + abs(x) + 0 * z <= radius[1])


@pytest.mark.parametrize("seed", range(4))
def test_near_the_mask_is_a_diamond_then_a_run_along_z(seed):
    rng = np.random.default_rng(seed)
    classes = (rng.random((9, 21, 30)) < 0.002).astype(np.uint8) * 2
    radius = seed % 3, 2 + seed, 2 + seed
    assert (near_mask(classes, radius) == dilated(classes > 0, radius)).all()


def test_the_sparse_sampler_draws_its_shares_from_each_volume_on_any_ranks(masks):
    rng = np.random.default_rng(0)
    classes = (rng.random((56, 36, 40)) < 0.001).astype(np.uint8)
    masks.with_mask_run(write_volume(masks.folder / "sparse.h5", raw=classes, classes=classes))
    sampling = {"policy": "sparse", "samples": 101, "true_ratio": 0.7, "radius": [1, 3, 3]}
    records = centres(masks.set(volumes__1__role="train").set_run(sampling=sampling))
    near = np.concatenate([dilated(part, (1, 3, 3)) for part in np.split(classes, [30])])
    expected = {("a", True): 70, ("a", False): 31, ("b", True): 70, ("b", False): 31}
    assert Counter((name, near[at]) for name, at in records) == expected
    assert len(set(records)) == len(records)
    assert centres(masks, ranks=2) == records


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"classes": 7}, r"bad.h5:classes holds the label 7 at z,y,x \[3, 4, 5\].*0 to 2"),
        ({"classes": -1}, "bad.h5:classes holds the label -1"),
        ({"weights": -0.5}, r"bad.h5:weights holds -0.5 at z,y,x \[3, 4, 5\]"),
        ({"weights": np.nan}, "bad.h5:weights holds nan"),
    ],
)
def test_a_wrong_value_is_named_before_training(masks, arrays, message):
    classes = blobs(np.random.default_rng(0), (56, 36, 40), [0, 1, 2], np.int16)
    content = {"raw": classes.copy(), "classes": classes, "weights": np.ones(classes.shape)}
    for name, value in arrays.items():
        content[name][3, 4, 5] = value
    masks.with_mask_run(write_volume(masks.folder / "bad.h5", **content))
    with pytest.raises(UserError, match=message):
        masks.set(volumes__0__weights="bad.h5:weights").do(*PREPARE)


def test_weights_of_another_shape_are_refused_in_the_plan(masks):
    write_volume(masks.folder / "w.h5", weights=np.ones((56, 40, 36)))
    with pytest.raises(UserError, match=r"w.h5 is 56×40×36; it must be 56×36×40"):
        masks.set(volumes__0__weights="w.h5").plan()


def test_a_class_that_never_occurs_is_a_warning(masks, caplog):
    with caplog.at_level(logging.WARNING):
        assert centres(masks.set_run(model__num_classes=5))
    assert "the classes [3, 4] never occur" in caplog.text
