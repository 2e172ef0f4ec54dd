"""Exact ids, reserved ids, and labels on blank image."""

from contextlib import closing

import h5py
import numpy as np
import pytest
from support import blobs, write_volume

from ffnflow.artifacts.partitions import NEVER
from ffnflow.artifacts.statistics import measure
from ffnflow.compat import compute_partitions
from ffnflow.evaluation.score import score
from ffnflow.geometry import Box
from ffnflow.runtime.comm import Comm
from ffnflow.runtime.machine import Machine
from ffnflow.sampling.classes import read_classes
from ffnflow.settings.volumes import VolumeSource
from ffnflow.tasks.affinity.stream import AffinityStream
from ffnflow.tasks.ffn.stream import CanvasStream
from ffnflow.tasks.mask.stream import MaskStream
from ffnflow.training.examples import Examples, Slots
from ffnflow.volumes.blank import SIDE, blank_in
from ffnflow.volumes.ids import RESERVED_IDS, has_id
from ffnflow.volumes.labelled import LabelledVolume

SHAPE = (7, 9, 11)
STREAMS = {"ffn": CanvasStream, "affinity": AffinityStream, "mask": MaskStream}


def source(path, **keys):
    return VolumeSource(name="v", image=f"{path}:raw", labels=f"{path}:labels", **keys)


def with_reserved(dtype):
    """Labels 0 to 2 among the reserved ids, and where those are."""
    labels = blobs(np.random.default_rng(0), SHAPE, [0, 1, 2, *RESERVED_IDS], np.uint64)
    return labels.view(dtype), labels > 2


@pytest.mark.parametrize("dtype", ["u8", "i8"])
def test_excluded_ids_of_18_digits_are_exact(tmp_path, dtype):
    ids = (720575940600000000 + np.arange(np.prod(SHAPE))).astype(dtype).reshape(SHAPE)
    path = write_volume(tmp_path / "v.h5", raw=ids % 7, labels=ids)
    exclude = {"path": f"{path}:labels", "ids": [-1, 2**64 - 9, *ids.ravel()[:302:2].tolist()]}
    volume = LabelledVolume(source(path, exclude=exclude))
    assert np.flatnonzero(volume.excluded(volume.label_box)).tolist() == [*range(0, 302, 2)]


def test_an_id_is_not_rounded_to_match_a_float():
    values = np.array([3, 2**24, np.inf], "f4")
    assert has_id(values, [3, 2**24 + 1, 10**60]).tolist() == [True, False, False]


@pytest.mark.parametrize("dtype", ["u8", "i8"])
def test_reserved_ids_are_unknown_to_training(tmp_path, dtype):
    labels, reserved = with_reserved(dtype)
    path = write_volume(tmp_path / "v.h5", raw=np.indices(SHAPE).sum(0), labels=labels)
    statistics = measure(source(path))
    volume = statistics.open()
    np.testing.assert_array_equal(volume.known(volume.label_box, labels), ~reserved)
    np.testing.assert_array_equal(read_classes(volume, volume.label_box, 3) == NEVER, reserved)
    assert statistics.labelled_voxels == np.isin(labels, (1, 2)).sum()


@pytest.mark.parametrize("dtype", ["u8", "i8"])
def test_reserved_ids_get_no_centres_from_the_original_flags(tmp_path, dtype):
    labels, reserved = with_reserved(dtype)
    path, output = write_volume(tmp_path / "v.h5", labels=labels), tmp_path / "out.h5"
    flags = [f"--input_volume={path}:labels", f"--output_volume={output}:af", "--min_size=0"]
    compute_partitions.main([*flags, "--lom_radius=1,1,1"], Machine(Comm(), threads=1))
    with h5py.File(output) as file:
        inner = np.s_[1:-1, 1:-1, 1:-1]
        np.testing.assert_array_equal(file["af"][inner] == NEVER, reserved[inner])
        assert file["af"].attrs["largest_object"] == max((labels == i).sum() for i in (1, 2))


@pytest.mark.parametrize("dtype", ["u8", "i8"])
def test_reserved_ids_are_not_scored_and_are_no_segment(tmp_path, dtype):
    labels, reserved = with_reserved(dtype)
    anything = np.random.default_rng(1).integers(1, 3, SHAPE)
    perfect = np.where(reserved, anything, labels.astype("i8"))
    path = write_volume(tmp_path / "v.h5", labels=labels, perfect=perfect)
    found = score(f"{path}:labels", f"{path}:perfect", "fill")
    assert [*found.values()] == pytest.approx([0, 0, 0, 1], abs=1e-9)
    coverage = score(f"{path}:perfect", f"{path}:labels", "fill")["coverage"]
    assert coverage == pytest.approx(1 - reserved.sum() / np.count_nonzero(perfect))


def torn(rng, shape):
    """Noise with rectangles of one grey value, of which some are too small to be blank."""
    image = rng.integers(3, size=shape, dtype=np.uint8)
    for section in [*image, *image]:
        (y, x), (height, width) = rng.integers(0, 30, 2), rng.integers(SIDE - 2, SIDE + 9, 2)
        section[y : y + height, x : x + width] = rng.integers(3)
    return image


def test_labels_on_blank_image_are_unknown_in_any_box(tmp_path):
    rng = np.random.default_rng(0)
    raw, labels = torn(rng, (5, 50, 61)), blobs(rng, (5, 50, 61), range(4))
    raw[2] = 9
    whole = Box.of_shape(raw.shape)
    expected = ~(blank_in(lambda box: raw[box.slices], whole, whole) & (labels != 0))
    statistics = measure(source(write_volume(tmp_path / "v.h5", raw=raw, labels=labels)))
    assert statistics.voxels_on_blank == (~expected).sum()
    volume = statistics.open()
    for box in whole.grow((1, 5, 5)).blocks((3, 17, 23)):
        inside = box & volume.label_box
        known = volume.known(box, volume.labels(box))[inside.slices_in(box)]
        np.testing.assert_array_equal(known, expected[inside.slices])


@pytest.mark.parametrize("task", ["ffn", "affinity", "mask"])
def test_no_task_learns_an_object_on_blank_image(project, neurites, tissue, task):
    with h5py.File(tissue if task == "mask" else neurites) as file:
        raw, labels = file["raw"][:].clip(9), file["classes" if task == "mask" else "labels"][:]
    raw[12:18] = 0
    path = write_volume(project.folder / "torn.h5", raw=raw, labels=labels)
    if task == "mask":
        project.with_mask_run(tissue)
    elif task == "affinity":
        project.with_affinity_run()
    run = project.plan().runs["tiny"].task.run
    volume = measure(source(path, box=":30,:,:", mean=0, stddev=1)).open()
    examples = Examples({"v": volume}, [("v", (z, 18, 20)) for z in range(10, 20)])
    with closing(STREAMS[task](run, examples, Slots(10), training=True)) as stream:
        image, *_, targets, weights = stream.next()
    is_blank = image[..., 0] == 0
    is_learnt = (targets * weights).reshape(*is_blank.shape, -1).any(axis=-1)
    assert is_blank.any() and is_learnt.any() and not (is_blank & is_learnt).any()
