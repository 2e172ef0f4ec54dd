"""Encodes centres as a gzip TFRecord stream of tf.train.Example, in bulk and without TensorFlow.

A record is its length (uint64), that length's checksum, the Example, and the Example's checksum.
An Example has `label_volume_name` (bytes) and `center` (three int64, in x,y,z order).
"""

import gzip
import zlib
from collections.abc import Sequence
from pathlib import Path

import numba
import numpy as np
from isal import igzip


def _crc32c_table() -> np.ndarray:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * np.uint32(0x82F63B78)
    return table


def _field(number: int, content: bytes) -> bytes:
    """A length-delimited protobuf field."""
    length = np.empty(10, np.uint8)
    used = _put_varint(length, 0, len(content))
    return bytes([number << 3 | 2]) + length[:used].tobytes() + content


_CRC_TABLE = _crc32c_table()
_CENTER_KEY = np.frombuffer(b"\x0a\x06center", np.uint8)
_MAX_BYTES_BESIDE_NAME = 80


@numba.njit(cache=True, inline="always")
def _put_varint(out: np.ndarray, at: int, value: int) -> int:
    while value >= 0x80:
        out[at] = value & 0x7F | 0x80
        value >>= 7
        at += 1
    out[at] = value
    return at + 1


@numba.njit(cache=True, inline="always")
def _put_bytes(out: np.ndarray, at: int, source: np.ndarray, start: int, stop: int) -> int:
    for i in range(start, stop):
        out[at + i - start] = source[i]
    return at + stop - start


@numba.njit(cache=True, inline="always")
def _put_header(out: np.ndarray, at: int, field: int, length: int) -> int:
    out[at] = field << 3 | 2
    return _put_varint(out, at + 1, length)


@numba.njit(cache=True, inline="always")
def _put_checksum(out: np.ndarray, start: int, stop: int) -> int:
    """Append TFRecord's masked CRC32C of out[start:stop]."""
    crc = 0xFFFFFFFF
    for i in range(start, stop):
        crc = int(_CRC_TABLE[(crc ^ out[i]) & 0xFF]) ^ crc >> 8
    crc ^= 0xFFFFFFFF
    masked = (crc >> 15 | crc << 17) + 0xA282EAD8
    for byte in range(4):
        out[stop + byte] = masked >> 8 * byte & 0xFF
    return stop + 4


@numba.njit(cache=True, nogil=True)
def _encode(
    centers_xyz: np.ndarray,
    volumes: np.ndarray,
    name_entries: np.ndarray,
    name_starts: np.ndarray,
    out: np.ndarray,
) -> int:
    values = np.empty(30, np.uint8)
    at = 0
    for i in range(len(volumes)):
        size = 0
        for axis in range(3):
            size = _put_varint(values, size, centers_xyz[i, axis])
        name_start, name_stop = name_starts[volumes[i]], name_starts[volumes[i] + 1]
        example = at + 12
        end = _put_header(out, example, 1, name_stop - name_start + size + 16)  # features
        end = _put_bytes(out, end, name_entries, name_start, name_stop)
        end = _put_header(out, end, 1, size + 14)  # the map's entry
        end = _put_bytes(out, end, _CENTER_KEY, 0, len(_CENTER_KEY))
        end = _put_header(out, end, 2, size + 4)  # Feature
        end = _put_header(out, end, 3, size + 2)  # Int64List
        end = _put_header(out, end, 1, size)  # packed values
        end = _put_bytes(out, end, values, 0, size)
        for byte in range(8):
            out[at + byte] = end - example >> 8 * byte & 0xFF
        _put_checksum(out, at, at + 8)
        at = _put_checksum(out, example, end)
    return at


def encode_records(centers: np.ndarray, volumes: np.ndarray, names: Sequence[str]) -> bytes:
    """One gzip member. `centers` is (n, 3), z,y,x and not negative; `volumes` index `names`."""
    entries = [
        _field(1, _field(1, b"label_volume_name") + _field(2, _field(1, _field(1, name.encode()))))
        for name in names
    ]
    lengths = [len(entry) for entry in entries]
    out = np.empty(len(centers) * (max(lengths) + _MAX_BYTES_BESIDE_NAME), np.uint8)
    used = _encode(
        np.ascontiguousarray(centers[:, ::-1], np.int64),
        volumes.astype(np.int64),
        np.frombuffer(b"".join(entries), np.uint8),
        np.cumsum([0, *lengths]),
        out,
    )
    return igzip.compress(out[:used].data, compresslevel=1, mtime=0)


def first_record_bytes(path: Path) -> int | None:
    """None unless the file starts like a TFRecord stream, in gzip or not."""
    try:
        with path.open("rb") as file:
            is_gzip = file.read(2) == b"\x1f\x8b"
        with gzip.open(path) if is_gzip else path.open("rb") as file:
            start = file.read(12)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        return None
    expected = np.frombuffer(start.ljust(12), np.uint8).copy()
    _put_checksum(expected, 0, 8)
    return int.from_bytes(start[:8], "little") if expected.tobytes() == start else None
