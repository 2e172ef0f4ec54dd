"""Encodes centres as a gzip TFRecord stream of tf.train.Example, in bulk and without TensorFlow.

A record is its length (uint64), that length's checksum, the Example, and the Example's checksum.
An Example has `label_volume_name` (bytes) and `center` (three int64, in x,y,z order).
"""

import gzip
import math
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numba
import numpy as np
from isal import igzip

_CRC_START = 0xFFFFFFFF
_MOST_CENTER_BYTES = 15  # three varints below 2³⁵


def _crc32c_table() -> np.ndarray:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = np.where(table & 1, (table >> 1) ^ np.uint32(0x82F63B78), table >> 1)
    return table


_CRC_TABLE = _crc32c_table()


@numba.njit(cache=True, inline="always")
def _crc_after(crc: int, byte: int) -> int:
    return int(_CRC_TABLE[(crc ^ byte) & 0xFF]) ^ crc >> 8


@numba.njit(cache=True)
def _crc(content: bytes) -> int:
    crc = _CRC_START
    for byte in content:
        crc = _crc_after(crc, byte)
    return crc


@numba.njit(cache=True, inline="always")
def _masked(crc: int) -> int:
    """TFRecord's checksum, from the state of a CRC32C."""
    crc ^= _CRC_START
    return (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF


def _header(length: int) -> bytes:
    return struct.pack("<QI", length, _masked(_crc(struct.pack("<Q", length))))


def _field(number: int, content: bytes) -> bytes:
    """A length-delimited protobuf field."""
    start, length = [number << 3 | 2], len(content)
    while length >= 0x80:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*start, length]) + content


def _example(name: str, center: bytes) -> bytes:
    """A serialised Example, which ends with the centre's varints."""
    features = {b"label_volume_name": (1, name.encode()), b"center": (3, center)}
    entries = (
        _field(1, _field(1, key) + _field(2, _field(kind, _field(1, value))))
        for key, (kind, value) in features.items()
    )
    return _field(1, b"".join(entries))


class RecordEncoder:
    """Encodes centres. What precedes one follows from its volume and size, and is made once."""

    def __init__(self, names: Sequence[str]) -> None:
        heads, crcs = [], []
        for name in names:
            for size in range(_MOST_CENTER_BYTES + 1):
                example = _example(name, bytes(size))
                start = example[: len(example) - size]
                heads.append(_header(len(example)) + start)
                crcs.append(_crc(start))
        self._lengths, self._crcs = np.array(list(map(len, heads))), np.array(crcs)
        width = 32 * math.ceil(self._lengths.max() / 32)
        self._heads = np.array(heads, f"S{width}").view(np.uint8).reshape(len(heads), -1)

    def __call__(self, centers: np.ndarray, volumes: np.ndarray) -> bytes:
        """One gzip member. `centers` is (n, 3), z,y,x and not negative; `volumes` index names."""
        assert not len(centers) or centers.max() < 2**35
        out = np.empty(len(centers) * (self._heads.shape[1] + _MOST_CENTER_BYTES + 4), np.uint8)
        given = (np.ascontiguousarray(array, np.int64) for array in (centers, volumes))
        used = _encode(*given, self._heads, self._lengths, self._crcs, out)
        return igzip.compress(out[:used].data, compresslevel=1, mtime=0)


@numba.njit(cache=True, nogil=True)
def _encode(
    centers: np.ndarray,
    volumes: np.ndarray,
    heads: np.ndarray,
    lengths: np.ndarray,
    crcs: np.ndarray,
    out: np.ndarray,
) -> int:
    at = 0
    for i in range(len(volumes)):
        head = volumes[i] * (_MOST_CENTER_BYTES + 1)
        for axis in range(3):
            for bits in range(0, 35, 7):
                head += 1 if bits == 0 or centers[i, axis] >> bits > 0 else 0
        for byte in range(heads.shape[1]):  # with its padding, which copies in whole vectors
            out[np.uint64(at + byte)] = heads[head, byte]
        at, crc = at + lengths[head], crcs[head]
        for axis in (2, 1, 0):
            value, more = centers[i, axis], True
            while more:
                more = value >= 0x80
                out[at] = byte = value & 0x7F | (0x80 if more else 0)
                at, crc, value = at + 1, _crc_after(crc, byte), value >> 7
        for byte in range(4):
            out[at + byte] = _masked(crc) >> 8 * byte & 0xFF
        at += 4
    return at


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def first_record_bytes(path: Path) -> int | None:
    """The first record's length, or None unless this is a TFRecord stream, in gzip or not."""
    try:
        with gzip.open(path) if is_gzip(path) else path.open("rb") as file:
            start = file.read(12)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        return None
    length = int.from_bytes(start[:8], "little")
    return length if _header(length) == start else None
