import tracemalloc

import h5py
import numpy as np
import pytest
from support import blobs, ffnflow, write_volume

from ffnflow.geometry import Box
from ffnflow.sampling.partitions import Partitioner, large_objects, object_sizes
from ffnflow.settings.stages import Sphere
from ffnflow.volumes.ids import RESERVED_IDS

THRESHOLDS = (0.1, 0.2, 1 / 3, 0.5, 0.9)


def slow_partitions(labels, radius, min_size=0, ids=None, spheres=()):
    classes = np.full(labels.shape, 255, np.uint8)
    for at in np.ndindex(labels.shape):
        if any(i < r or i + r >= n for i, r, n in zip(at, radius, labels.shape, strict=True)):
            continue
        if any(np.linalg.norm(np.subtract(at, s.center)) <= s.radius for s in spheres):
            continue
        label = labels[at]
        window = labels[tuple(slice(i - r, i + r + 1) for i, r in zip(at, radius, strict=True))]
        counts = label != 0 and (labels == label).sum() >= min_size and (not ids or label in ids)
        classes[at] = 1 + sum(t <= (window == label).mean() for t in THRESHOLDS) if counts else 0
    return classes


def fast_partitions(labels, radius, min_size=0, ids=None, spheres=(), block=(5, 7, 6)):
    region = Box.of_shape(labels.shape)

    def read(box):
        return labels[box.slices]

    objects = large_objects(object_sizes(read, region, block), min_size, ids)
    classes = np.full(labels.shape, 255, np.uint8)
    for box, part in Partitioner(read, region, radius, THRESHOLDS, objects, spheres).blocks(
        2, block
    ):
        classes[box.slices] = part
    return classes


@pytest.mark.parametrize("seed", range(8))
def test_blocks_equal_the_definition(seed):
    rng = np.random.default_rng(seed)
    labels = blobs(rng, rng.permutation([11, 14, 17]), range(7))
    radius = tuple(rng.permutation(4)[:3].tolist())
    options = {
        "min_size": int(rng.integers(400)),
        "ids": [1, 2, 5] if seed % 2 else None,
        "spheres": [Sphere(center=(4, 9, 6), radius=3), Sphere(center=(-1, 2, 30), radius=2)],
    }
    expected = slow_partitions(labels, radius, **options)
    np.testing.assert_array_equal(fast_partitions(labels, radius, **options), expected)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8"])
def test_neighbouring_ids_stay_apart_at_the_limits_of_each_type(dtype):
    limits = np.iinfo(dtype)
    highest = min(limits.max, min(RESERVED_IDS) - 1)
    ids = [0, highest, highest - 1, highest - 2, limits.min or 1]
    labels = blobs(np.random.default_rng(0), (9, 12, 15), ids, dtype)
    small = np.vectorize(ids.index)(labels.astype(object))
    found = fast_partitions(labels, (1, 2, 3), ids=[ids[2], ids[4]])
    np.testing.assert_array_equal(found, slow_partitions(small, (1, 2, 3), ids=[2, 4]))


def test_memory_follows_the_block():
    def peak(depth):
        def read(box):
            return np.full(box.shape, 1 + box.start[0] // 64, np.uint64)

        region = Box.of_shape((depth, 48, 64))
        tracemalloc.start()
        objects = set(object_sizes(read, region, (32, 32, 32)))
        for _ in Partitioner(read, region, (4, 4, 4), THRESHOLDS, objects).blocks(1, (32, 32, 32)):
            pass
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(64)  # loads the kernels
    assert peak(1280) < 1.3 * peak(128)


def read_partitions(project):
    [path] = (project.folder / "results/partitions").glob("a_*.h5")
    return h5py.File(path)["partitions"]


@pytest.mark.parametrize("name", ["whole", "crop", "crop_restricted"])
def test_reference_partitions(project, data, name):
    volume = data / "fib25/training_sample2.h5"
    row = {"name": "a", "role": "train", "image": f"{volume}:raw", "labels": f"{volume}:labels"}
    settings = {"radius": 24}
    if name != "whole":
        row["box"] = "20:100,40:160,60:210"
        settings = {"radius": [6, 14, 20], "thresholds": [0.1, 0.3, 0.5, 0.8], "min_size": 1000}
    if name == "crop_restricted":
        settings["ids"] = {"a": [2150, 60683, 24720, 56811, 37164, 2491]}
        settings["exclusion_spheres"] = {"a": [{"center": [50, 90, 130], "radius": 15}]}
    project.set(volumes=[row], partitions=settings).do("compute_partitions")
    expected = h5py.File(data / "reference/partitions.h5")[name][:]
    np.testing.assert_array_equal(read_partitions(project), expected)


@pytest.mark.parametrize("avoid", [False, True])
def test_ignored_and_excluded_voxels_get_no_centres(project, tmp_path, avoid):
    labels = np.ones((20, 24, 28), np.uint8)
    labels[:, :, :10] = 2
    exclude = np.zeros((10, 12, 14), bool)
    exclude[5, 6, 9] = True
    path = write_volume(tmp_path / "v.h5", None, raw=labels, labels=labels, exclude=exclude)
    row = {
        key: f"{path}:{name}"
        for key, name in [("image", "raw"), ("labels", "labels"), ("exclude", "exclude")]
    }
    project.set(
        volumes=[{"name": "a", "role": "train", "ignore_ids": [2], "voxel_size": 10, **row}]
    )
    project.set(partitions={"radius": [1, 2, 3], "min_size": 0, "avoid_exclude": avoid})
    usable = np.zeros(labels.shape, bool)
    usable[1:-1, 2:-2, 10:-3] = True
    usable[np.s_[9:13, 10:16, 15:23] if avoid else np.s_[10:12, 12:14, 18:20]] = False
    np.testing.assert_array_equal(
        read_partitions(project.do("compute_partitions"))[:] != 255, usable
    )


def test_original_flags_are_xyz_and_keep_the_rest_of_the_output_file(tmp_path, data):
    labels = h5py.File(data / "fib25/training_sample2.h5")["labels"][20:100, 40:160, 60:210]
    source = write_volume(tmp_path / "at 12:00.h5", stack=labels)
    output = write_volume(tmp_path / "out.h5", other=np.arange(8).reshape(2, 2, 2))
    (tmp_path / "flags").write_text("--thresholds=0.1,0.3,0.5,0.8\n# a comment\n--min_size=1000\n")
    flags = [
        *(
            "compat",
            "compute_partitions",
            f"--input_volume={source}:stack",
            "--lom_radius",
            "20,14,6",
        ),
        *("--id_whitelist=2150,60683,24720,56811,37164,2491", "--exclusion_regions=70,50,30,15"),
        f"--flagfile={tmp_path / 'flags'}",
    ]
    ffnflow(*flags, f"--output_volume={output}:af")
    with h5py.File(output) as file:
        found = file["af"]
        expected = h5py.File(data / "reference/partitions.h5")["crop_restricted"][:]
        np.testing.assert_array_equal(found, expected)
        inner = np.unique(expected[6:-6, 14:-14, 20:-20], return_counts=True)
        np.testing.assert_array_equal(found.attrs["partition_counts"], inner)
        assert found.attrs["bounding_boxes"].tolist() == [[[20, 14, 6], [110, 92, 68]]]
        assert found.compression == "gzip"
        assert file["other"][1, 1, 1] == 7

    before = source.read_bytes()
    assert "file of the input" in ffnflow(*flags, f"--output_volume={source}:af", status=2)
    assert source.read_bytes() == before
    assert "holds no partitions" in ffnflow(*flags, f"--output_volume={output}:other", status=2)
    assert "Did you mean 'min_size'" in ffnflow(*flags, "--minsize=3", status=2)
