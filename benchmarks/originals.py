"""Plain versions of the original methods, as the baselines of bench.py.

usage: python benchmarks/originals.py partitions LABELS.h5 OUT.h5
       python benchmarks/originals.py coordinates PARTITIONS.h5 OUT.gz

Each prints the CPU seconds of its kernel, which lies between reading and writing the arrays.
"""

import sys
import time

import h5py
import numpy as np

RADIUS, MIN_SIZE = 24, 10_000
MOST_RECORDS = 1_000_000  # each takes as long as any other
THRESHOLDS = (0.025, 0.05, 0.075, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def summed_table_classes(labels, radius=RADIUS, min_size=MIN_SIZE):
    """A summed table of the whole volume for each label."""
    inner, side = (slice(radius, -radius),) * 3, 2 * radius + 1
    classes = np.full(labels.shape, 255, np.uint8)
    classes[inner] = 0
    ids, sizes = np.unique(labels, return_counts=True)
    for label in ids[(sizes >= min_size) & (ids != 0)]:
        mask = labels == label
        sums = np.pad(mask, [(1, 0)] * 3)
        for axis in range(3):
            sums = sums.cumsum(axis, np.int32)
        sums = sums[side:] - sums[:-side]
        sums = sums[:, side:] - sums[:, :-side]
        sums = sums[:, :, side:] - sums[:, :, :-side]
        shares = sums[mask[inner]] / side**3
        classes[inner][mask[inner]] = 1 + np.searchsorted(THRESHOLDS, shares, "right")
    return classes


def balanced_centers(classes):
    rng = np.random.default_rng(0)
    pools = [np.flatnonzero(classes == c) for c in np.unique(classes) if c != 255]
    most = max(map(len, pools))
    voxels = np.concatenate([np.resize(rng.permutation(pool), most) for pool in pools])
    return np.column_stack(np.unravel_index(rng.permutation(voxels), classes.shape))


def write_records(centers, path):
    """One tf.train.Example for each record."""
    import tensorflow as tf

    with tf.io.TFRecordWriter(path, "GZIP") as writer:
        for z, y, x in centers:
            feature = {
                "center": tf.train.Feature(int64_list=tf.train.Int64List(value=[x, y, z])),
                "label_volume_name": tf.train.Feature(bytes_list=tf.train.BytesList(value=[b"a"])),
            }
            example = tf.train.Example(features=tf.train.Features(feature=feature))
            writer.write(example.SerializeToString())


def partitions(source, output):
    with h5py.File(source) as file:
        labels = file["labels"][:]
    started = time.process_time()
    classes = summed_table_classes(labels)
    print(time.process_time() - started)
    with h5py.File(output, "w") as file:
        file.create_dataset("classes", data=classes, compression="gzip")


def coordinates(source, output):
    """Prints the records, the seconds, and those of them that are only scaled up."""
    import tensorflow  # noqa: F401  (its start is no part of the kernel)

    with h5py.File(source) as file:
        classes = file["classes"][:]
    started = time.process_time()
    centers = balanced_centers(classes)
    drawn = time.process_time()
    write_records(centers[:MOST_RECORDS], output)
    ended = time.process_time()
    left_out = (ended - drawn) * max(len(centers) / MOST_RECORDS - 1, 0)
    print(len(centers), ended - started + left_out, left_out)


if __name__ == "__main__":
    {"partitions": partitions, "coordinates": coordinates}[sys.argv[1]](*sys.argv[2:])
