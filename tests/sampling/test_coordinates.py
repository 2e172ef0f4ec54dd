import gzip
import json
import shutil
import tracemalloc
from collections import Counter

import h5py
import numpy as np
import pytest
from support import blobs, ffnflow, write_volume

from ffnflow.artifacts.partitions import open_partitions
from ffnflow.artifacts.tfrecord import RecordEncoder
from ffnflow.errors import UserError
from ffnflow.runtime.comm import Comm
from ffnflow.sampling.coordinates import Census
from ffnflow.sampling.permutation import permute
from ffnflow.training.records import ShardedRecords, read_shard


def sources(folder, **arrays):
    path = write_volume(folder / "partitions.h5", **arrays)
    return [open_partitions(name, f"{path}:{name}") for name in arrays]


def draw(partitions, margin=(0, 0, 0), cap=None, background=False, seed=0):
    census = Census(partitions, margin, background, Comm())
    shards = census.draw(census.equal_quotas(cap), np.random.default_rng(seed), shard_size=1000)
    return [
        (v, *c) for s in shards for v, c in zip(s.volumes.tolist(), s.centers.tolist(), strict=True)
    ]


def permuted(indices, size, keys):
    permute(result := np.array(indices), size, keys)
    return result.tolist()


def plainly_permuted(index, size, keys):
    side = int(size**0.5) + 1
    left, right = divmod(index, side)
    for key in keys.tolist():
        mixed = (right ^ key) * 0x9E3779B97F4A7C15 % 2**64
        mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 % 2**64
        left, right = right, (left + ((mixed >> 32) * side >> 32)) % side
    index = left * side + right
    return index if index < size else plainly_permuted(index, size, keys)


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 4099])
def test_permute_is_a_permutation(size):
    keys = np.random.default_rng(size).integers(0, 2**64, 6, np.uint64)
    assert sorted(permuted(range(size), size, keys)) == list(range(size))


@pytest.mark.parametrize("size", [5, 1000, 10**7 + 1, 2**50 - 10**8])
def test_permute_equals_its_plain_form(size):
    rng = np.random.default_rng(size)
    keys, side = rng.integers(0, 2**64, 6, np.uint64), int(size**0.5) + 1
    multiples = rng.integers(1, size // side + 1, 300) * side  # where a rounded quotient would err
    indices = np.concatenate(
        [rng.integers(size, size=300), multiples % size, multiples - 1]
    ).tolist()
    assert permuted(indices, size, keys) == [plainly_permuted(i, size, keys) for i in indices]


def test_permute_sends_an_index_anywhere_with_equal_odds():
    keys = np.random.default_rng(0).integers(0, 2**64, (20_000, 6), np.uint64)
    counts = np.bincount([permuted([3], 40, one)[0] for one in keys], minlength=40)
    assert ((counts - 500) ** 2 / 500).sum() < 80  # chi-squared, 39 degrees of freedom


@pytest.mark.parametrize("seed", range(6))
def test_every_class_gives_its_quota_and_repeats_evenly(tmp_path, seed):
    rng = np.random.default_rng(seed)
    arrays = [
        blobs(rng, shape, [0, 1, 1, 1, 2, 7, 255], "u1") for shape in [(9, 13, 140), (12, 8, 10)]
    ]
    margin, cap, background = (
        tuple(rng.permutation(3).tolist()),
        [None, 300][seed % 2],
        seed % 3 == 0,
    )
    pools = {c: [] for c in [0] * background + [1, 2, 7]}
    for volume, array in enumerate(arrays):
        for at in np.ndindex(array.shape):
            if all(m <= i < n - m for i, m, n in zip(at, margin, array.shape, strict=True)):
                pools.get(array[at], []).append((volume, *at))
    pools = [pool for pool in pools.values() if pool]
    quota = min(max(map(len, pools)), cap or np.inf)

    drawn = Counter(draw(sources(tmp_path, a=arrays[0], b=arrays[1]), margin, cap, background))
    assert drawn.total() == quota * len(pools)
    for pool in pools:
        times = [drawn[voxel] for voxel in pool]
        assert sum(times) == quota
        assert max(times) - min(times) <= 1


def test_the_order_is_shuffled_and_follows_the_seed(tmp_path):
    classes = np.repeat(np.uint8([1, 2]), 3000).reshape(20, 15, 20)
    partitions = sources(tmp_path, a=classes)
    first = draw(partitions)
    assert first == draw(partitions) != draw(partitions, seed=1)
    z = np.array(first)[:, 1]
    assert abs(np.corrcoef(z, np.arange(len(z)))[0, 1]) < 0.05
    assert abs(np.corrcoef(z[1:], z[:-1])[0, 1]) < 0.05


def test_memory_follows_the_samples_and_not_the_largest_class_or_the_volumes(tmp_path):
    classes = np.ones((128, 256, 256), "u1")
    classes[0, 0, :12] = range(2, 14)
    [partitions], peaks = sources(tmp_path, a=classes), []
    draw([partitions], cap=1)  # compiles
    for volumes in (1, 10):
        tracemalloc.start()
        assert len(draw([partitions] * volumes, cap=50)) == 13 * 50
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] < 4 * classes.size and peaks[1] < 1.5 * peaks[0]  # a list takes 24 a voxel


def test_records_equal_tensorflows_own(tmp_path):
    import tensorflow as tf

    rng = np.random.default_rng(0)
    names = ["a", "größe", "n" * 300]
    centers = rng.integers(0, 2 ** rng.integers(1, 36, (200, 3)))
    volumes = rng.integers(3, size=200)
    (path := tmp_path / "c.gz").write_bytes(RecordEncoder(names)(centers, volumes))
    records = list(tf.data.TFRecordDataset(str(path), "GZIP"))  # this checks each checksum
    for record, center, volume in zip(records, centers, volumes, strict=True):
        expected = tf.train.Example()
        expected.features.feature["center"].int64_list.value[:] = center[::-1]
        expected.features.feature["label_volume_name"].bytes_list.value[:] = [
            names[volume].encode()
        ]
        assert tf.train.Example.FromString(record.numpy()) == expected


def test_reference_coordinates(tmp_path, data):
    path = data / "reference/partitions.h5"
    ffnflow(
        *("compat", "build_coordinates", f"--partition_volumes=fib25:{path}:whole"),
        *(f"--coordinate_output={tmp_path / 'ours'}", "--margin=120,120,120"),
    )
    classes, found = h5py.File(path)["whole"][:], []
    for file in (data / "reference/coordinates.tfrecord.gz", tmp_path / "ours"):
        names, _, centers = read_shard(file)
        found.append((names, Counter(classes[*centers.T].tolist()), set(map(tuple, centers))))
    assert found[0] == found[1]
    assert found[0][1].total() == 1815
    assert [file.name for file in tmp_path.iterdir()] == ["ours"]


def test_original_flags_write_one_file_under_mpi(tmp_path):
    classes = blobs(np.random.default_rng(0), (30, 150, 50), [0, 1, 2, 3], "u1")
    path = write_volume(tmp_path / "p.h5", af=classes)
    ffnflow(
        *("compat", "build_coordinates", f"--partition_volumes=v:{path}:af", "--margin=1,2,3"),
        *(f"--coordinate_output={tmp_path / 'out'}", "--max_samples=30000", "--ignore_zero"),
        ranks=2,
    )
    centers = read_shard(tmp_path / "out")[2]
    assert Counter(classes[*centers.T].tolist()) == {1: 30000, 2: 30000, 3: 30000}
    assert (centers >= [1, 2, 3]).all() and (centers < [29, 148, 47]).all()


def test_one_two_and_three_ranks_write_the_same_records(project, tmp_path):
    labels = blobs(np.random.default_rng(0), (20, 150, 290), range(1, 9))
    path = write_volume(tmp_path / "wide.h5", labels=labels)
    wide = {"name": "wide", "role": "train", "image": str(path), "labels": str(path)}
    project.set(volumes__1=wide, coordinates__max_per_class=22_000).do("compute_partitions")
    outputs = []
    for ranks in (1, 2, 3):
        assert f"Ranks: {ranks}" in project.command("coordinates", ranks=ranks)
        [manifest] = project.folder.glob("results/coordinates/*/manifest.json")
        shards = json.loads(manifest.read_text())["shards"]
        assert sorted(shards) == sorted(file.name for file in manifest.parent.glob("*.gz"))
        records = [gzip.decompress((manifest.parent / name).read_bytes()) for name in shards]
        outputs.append((manifest.read_text(), records))
        (manifest.parent / "coordinates-00009-of-00010.tfrecord.gz").touch()  # a stale shard
        shutil.rmtree(project.folder / "results/provenance/build_coordinates")
    assert outputs[0] == outputs[1] == outputs[2]
    assert len(shards) > 3 and set(list(shards.values())[:-1]) == {65_536}


def test_a_failure_on_one_rank_ends_all(project, tmp_path):
    labels = blobs(np.random.default_rng(0), (20, 30, 290), range(1, 9))
    path = write_volume(tmp_path / "wide.h5", labels=labels)
    project.set(volumes=[{"name": "a", "role": "train", "image": str(path), "labels": str(path)}])
    [partitions] = project.do("compute_partitions").folder.glob("results/partitions/*.h5")
    with h5py.File(partitions, "r+") as file:  # a chunk that rank 1 alone reads
        file["partitions"].id.write_direct_chunk((0, 0, 192), b"not gzip")
    output = project.command("coordinates", ranks=2, status=None, timeout=60)
    assert output.count("Cannot read") == 1 and "Traceback" not in output
    assert not list(project.folder.glob("results/coordinates/*/manifest.json"))


def test_centres_are_in_the_label_files_voxels(project, neurites):
    project.set(volumes__0__box="10:30,3:33,5:38").do("compute_partitions", "build_coordinates")
    [manifest] = project.folder.glob("results/coordinates/*/manifest.json")
    records = ShardedRecords.of_manifest(manifest, 1)
    centers = np.array([records[i][1] for i in range(len(records))])
    assert centers.min(axis=0).tolist() == [14, 9, 11]
    assert centers.max(axis=0).tolist() == [25, 26, 31]
    assert h5py.File(neurites)["labels"][:][*centers.T].all()


def test_no_centres_is_explained(project):
    project.set(partitions__min_size=10**6).do("compute_partitions")
    for rule in ("build_coordinates", "choose_held_out"):
        with pytest.raises(UserError, match=r"below partitions.min_size .* largest has \d+"):
            project.do(rule)


def test_plain_shards_are_read_and_truncated_ones_named(tmp_path):
    content = RecordEncoder(["a"])(np.arange(3000).reshape(-1, 3), np.zeros(1000))
    (path := tmp_path / "shard").write_bytes(gzip.decompress(content))
    assert ShardedRecords({path: 1000}, 1)[999] == ("a", (2997, 2998, 2999))
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(UserError, match="truncated"):
        ShardedRecords({path: 1000}, 1)[0]
