"""Reads coordinate shards with TensorFlow's own TFRecord reader."""

import bisect
import functools
import itertools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from ffnflow.artifacts.manifest import Manifest
from ffnflow.artifacts.tfrecord import first_record_bytes, is_gzip
from ffnflow.errors import UserError, raise_if_passing
from ffnflow.geometry import Vec3, vec3
from ffnflow.settings import limits

_FEATURES_XYZ = {
    "center": tf.io.FixedLenFeature([3], tf.int64),
    "label_volume_name": tf.io.FixedLenFeature([], tf.string),
}


def read_shard(path: Path) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The volumes' names, each record's index into them, and the (n, 3) centres as z,y,x."""
    names: dict[str, int] = {}
    volumes, centers = [np.empty(0, np.int32)], [np.empty((0, 3), np.int32)]
    try:
        compression = "GZIP" if is_gzip(path) else ""
        size = first_record_bytes(path) or 0
        if size > limits.RECORD_BYTES:
            raise UserError(
                f"{path} has a record of {size:,} bytes, and a coordinate has at most "
                f"{limits.RECORD_BYTES:,}. It holds something else."
            )
        with tf.device("CPU"):
            for batch in tf.data.TFRecordDataset(str(path), compression).batch(1 << 16):
                parsed = tf.io.parse_example(batch, _FEATURES_XYZ)
                found, which = tf.unique(parsed["label_volume_name"])
                numbers = [names.setdefault(name.decode(), len(names)) for name in found.numpy()]
                volumes.append(np.array(numbers, np.int32)[which.numpy()])
                centers.append(parsed["center"].numpy()[:, ::-1].astype(np.int32))
    except (OSError, tf.errors.DataLossError, tf.errors.InvalidArgumentError) as error:
        raise_if_passing(error)
        cause = getattr(error, "strerror", None) or "it is truncated, or holds no coordinates"
        raise UserError(f"Cannot read {path}: {cause}. Build the coordinates again.") from None
    return list(names), np.concatenate(volumes), np.concatenate(centers)


class ShardedRecords:
    """The records of all shards by number. Gzip cannot seek, so those in use are kept decoded."""

    def __init__(self, shards: Mapping[Path, int], cached_shards: int) -> None:
        self._shards = list(shards.items())
        self._starts = [0, *itertools.accumulate(shards.values())]
        self._decoded = functools.lru_cache(cached_shards)(self._decode)

    @staticmethod
    def of_manifest(path: Path, cached_shards: int) -> "ShardedRecords":
        shards = {path.parent / name: count for name, count in Manifest.read(path).shards.items()}
        return ShardedRecords(shards, cached_shards)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> tuple[str, Vec3]:
        shard = bisect.bisect_right(self._starts, index) - 1
        names, volumes, centers = self._decoded(shard)
        within = index - self._starts[shard]
        return names[volumes[within]], vec3(centers[within])

    def _decode(self, shard: int) -> tuple[list[str], np.ndarray, np.ndarray]:
        path, count = self._shards[shard]
        names, volumes, centers = read_shard(path)
        if len(centers) != count:
            raise UserError(
                f"{path} is truncated: it has {len(centers)} of its {count} records. "
                "Build the coordinates again."
            )
        return names, volumes, centers
