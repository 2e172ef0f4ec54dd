import h5py
import numpy as np
import pytest
import zarr
from support import write_volume

from ffnflow.artifacts.atomic import atomic_path
from ffnflow.artifacts.statistics import measure
from ffnflow.errors import UserError
from ffnflow.geometry import Box
from ffnflow.settings.volumes import VolumeSource
from ffnflow.volumes.labelled import LabelledVolume
from ffnflow.volumes.volume import open_volume

VOXELS = np.arange(6 * 8 * 10, dtype=np.uint16).reshape(6, 8, 10)


def source(path, **keys):
    return VolumeSource(**{"name": "v", "image": f"{path}:raw", "labels": f"{path}:labels"} | keys)


def write_zarr(path, version, **arrays):
    group = zarr.open_group(path, mode="a", zarr_format=version)
    for name, array in arrays.items():
        group.create_array(name, data=array, chunks=(4, 4, 4)).attrs["resolution"] = [30, 6, 6]


@pytest.mark.parametrize("form", ["hdf5", "big-endian", "zarr2", "zarr3"])
@pytest.mark.parametrize("dataset", [":volumes/raw", ":/volumes/raw", ""])
def test_each_format_reads_the_same_box(tmp_path, monkeypatch, form, dataset):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / "my data 12:30"
    if form.startswith("zarr"):
        write_zarr(path, int(form[-1]), **{"volumes/raw": VOXELS})
    else:
        write_volume(
            path, (30, 6, 6), **{"volumes/raw": VOXELS.astype(">u2" if "big" in form else "<u2")}
        )
    volume = open_volume(f"~/{path.name}{dataset}")
    assert (volume.shape, volume.voxel_size, volume.dtype) == ((6, 8, 10), (30, 6, 6), np.uint16)
    np.testing.assert_array_equal(volume.read(Box((1, 2, 3), (5, 7, 9))), VOXELS[1:5, 2:7, 3:9])


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("gone.h5:raw", "gone.h5 does not exist"),
        ("v.h5:rwa", "no dataset 'rwa'. Did you mean 'raw'. Known: flat, raw"),
        ("v.h5", r"several datasets \(flat, raw\)"),
        ("v.h5:flat", r"shape \(6, 8, 5, 2\).*v.h5:flat\[0\]"),
        ("v.zarr:labels", "no dataset 'labels'.*Known: raw"),
        ("text.h5:raw", "is none of HDF5, Zarr"),
        (".", "is none of HDF5, Zarr"),
        ("v.h5:raw[clahe]", "no dataset"),
        ("v.h5:raw[scale=1]", "only one scale"),
        ("v.h5:raw[bad=6]", "sections 0 to 5"),
    ],
)
def test_bad_references_are_explained(tmp_path, monkeypatch, reference, message):
    monkeypatch.chdir(tmp_path)
    write_volume("v.h5", raw=VOXELS, flat=VOXELS.reshape(6, 8, 5, 2))
    write_zarr("v.zarr", 3, raw=VOXELS)
    (tmp_path / "text.h5").write_text("hello")
    with pytest.raises(UserError, match=message):
        open_volume(reference)


@pytest.mark.parametrize(
    ("labels", "keys", "message"),
    [
        (VOXELS[1:], {}, "is 6×8×10, but the labels .* are 5×8×10.*offset"),
        (VOXELS.T, {}, "axes look swapped"),
        (VOXELS / 2, {}, "must be integers"),
        (VOXELS[1:], {"offset": (2, 0, 0)}, "stick out"),
        (VOXELS, {"box": "0:7,:,:"}, "inside 0:6,0:8,0:10"),
        (VOXELS[:2], {"offset": (0, 0, 0), "box": "3:,:,:"}, "misses the labels"),
    ],
)
def test_arrays_that_do_not_fit_are_explained(tmp_path, labels, keys, message):
    path = write_volume(tmp_path / "v.h5", raw=VOXELS, labels=labels)
    with pytest.raises(UserError, match=f"Volume 'v'.*{message}"):
        LabelledVolume(source(path, **keys))


@pytest.mark.parametrize("stated_in", ["config", "file"])
def test_placed_labels_line_up_and_the_image_around_them_is_context(tmp_path, stated_in):
    path = write_volume(tmp_path / "v.h5", (40, 4, 4), raw=VOXELS, labels=VOXELS[1:5, 2:7, 3:9])
    if stated_in == "file":
        with h5py.File(path, "r+") as file:
            file["raw"].attrs["offset"], file["labels"].attrs["offset"] = (40, 0, 4), (80, 8, 16)
    volume = LabelledVolume(
        source(path, box=":4,:,:", offset=(1, 2, 3) if stated_in == "config" else None)
    )
    assert volume.label_box == Box((0, 0, 0), (3, 5, 6))
    image, labels = volume.image(volume.image_box), volume.labels(volume.image_box)
    known = volume.known(volume.image_box, labels)
    np.testing.assert_array_equal(image, VOXELS[:4])
    np.testing.assert_array_equal(labels, np.where(known, image, 0))
    assert known.sum() == 3 * 5 * 6


@pytest.mark.parametrize("scale", [(1, 1, 1), (1, 2, 2), (2, 3, 4)])
def test_exclude_may_be_coarser(tmp_path, scale):
    coarse = np.random.default_rng(0).integers(
        2, size=np.ceil(np.divide(VOXELS.shape, scale)).astype(int)
    )
    path = write_volume(tmp_path / "v.h5", raw=VOXELS, labels=VOXELS[1:, 2:, 3:])
    write_volume(path, tuple(10 * s for s in scale), exclude=coarse)
    volume = LabelledVolume(source(path, offset=(1, 2, 3), exclude=f"{path}:exclude"))
    fine = np.kron(coarse, np.ones(scale))[1:6, 2:8, 3:10]
    np.testing.assert_array_equal(volume.excluded(volume.label_box), fine)


def test_ignored_ids_are_compared_exactly(tmp_path):
    labels = VOXELS.astype(np.uint64) + 2**63
    path = write_volume(tmp_path / "v.h5", raw=VOXELS, labels=labels)
    volume = LabelledVolume(source(path, ignore_ids=(-1, 2**63 + 5)))
    assert np.flatnonzero(~volume.known(volume.label_box, labels)).tolist() == [5]


def test_statistics_follow_the_voxels_in_the_box_and_not_their_storage(tmp_path):
    path = write_volume(tmp_path / "v.h5", raw=VOXELS, labels=VOXELS)
    found = measure(source(path, box="2:,:,:"))
    [image] = found.channels
    assert (image.mean, image.stddev) == pytest.approx((VOXELS[2:].mean(), VOXELS[2:].std()), 1e-5)
    write_zarr(tmp_path / "v.zarr", 2, raw=VOXELS[2:].astype("f4"), labels=VOXELS[2:].astype("i8"))
    copy = measure(source(tmp_path / "v.zarr"))
    assert (copy.channels, copy.labels_digest) == (found.channels, found.labels_digest)
    write_volume(path, labels=np.where(VOXELS == 400, 0, VOXELS))
    assert measure(source(path, box="2:,:,:")).labels_digest != found.labels_digest
    [given] = measure(source(path, mean=0, stddev=3)).channels
    assert (given.mean, given.stddev) == (0, 3)


def test_one_channel_or_one_image_is_a_volume(tmp_path):
    path = write_volume(tmp_path / "v.h5", both=np.stack([VOXELS, 2 * VOXELS], axis=-1))
    write_volume(path, (4, 5), flat=VOXELS[3])
    second, flat = open_volume(f"{path}:both[1]"), open_volume(f"{path}:flat")
    np.testing.assert_array_equal(second.read(second.box), 2 * VOXELS)
    np.testing.assert_array_equal(flat.read(Box((0, 1, 2), (1, 5, 7))), VOXELS[3:4, 1:5, 2:7])
    assert flat.voxel_size[1:] == (4, 5)


@pytest.mark.parametrize(("value", "message"), [(7, "every voxel .* is 7"), (np.nan, "NaN")])
def test_useless_images_are_refused(tmp_path, value, message):
    path = write_volume(tmp_path / "v.h5", raw=np.full(VOXELS.shape, value), labels=VOXELS)
    with pytest.raises(UserError, match=message):
        measure(source(path))


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), atomic_path(path) as partial:
        partial.write_text("ne")
        raise OSError("full")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]
