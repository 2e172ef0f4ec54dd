"""Outputs of several arrays: an HDF5 file if the name says so, and else a Zarr 3 group."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ffnflow.artifacts.atomic import write_text
from ffnflow.artifacts.documents import FORMAT_VERSION
from ffnflow.errors import UserError
from ffnflow.geometry import Box, VoxelSize
from ffnflow.settings.base import canonical_json
from ffnflow.volumes.formats.stored import MAIN_ARRAY, file_store
from ffnflow.volumes.volume import Volume

_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
_ZARR_SUFFIXES = (".zarr", "")
BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CODECS = (BYTES, {"name": "zstd", "configuration": {"level": 1}})
_TABLE_ROWS = 1 << 22  # in one file


def is_hdf5(path: Path) -> bool:
    return path.suffix.lower() in _HDF5_SUFFIXES


def digest(identity: Any) -> str:
    return hashlib.sha256(canonical_json(identity).encode()).hexdigest()


@dataclass(frozen=True)
class Format:
    kind: str
    arrays: tuple[str, ...]  # the first is the one that the bare path stands for

    def stamp(self, made_from: str) -> dict[str, Any]:
        """The attributes of the group. `made_from` is a digest of all that decides its content."""
        return {
            "format": f"ffnflow {self.kind}",
            "format_version": FORMAT_VERSION,
            "made_from": made_from,
            MAIN_ARRAY: self.arrays[0],
        }

    def made_from(self, path: Path) -> str | None:
        """None unless `path` is such an output, and holds nothing else."""
        if is_hdf5(path) and h5py.is_hdf5(path):
            with h5py.File(path, "r") as file:
                stamp, names = dict(file.attrs), set(file)
        elif not is_hdf5(path) and (path / "zarr.json").is_file():
            stamp = zarr_attributes(path)
            names = {child.name for child in path.glob("[!.]*")} - {"zarr.json"}
        else:
            return None
        ours = stamp.get("format") == f"ffnflow {self.kind}" and names <= set(self.arrays)
        return stamp["made_from"] if ours else None

    def check_output(self, path: Path, *inputs: Path) -> None:
        """Only an earlier output may be replaced, and never one that is being read."""
        if not is_hdf5(path) and path.suffix.lower() not in _ZARR_SUFFIXES:
            raise UserError(f"Name the output like out.zarr or out.h5, not {path.name}.")
        check_replaceable(path, self.made_from(path) is not None, f"a {self.kind}", inputs)


def check_replaceable(path: Path, is_ours: bool, what: str, inputs: Sequence[Path]) -> None:
    for given in inputs:
        if given.resolve().is_relative_to(path.resolve()):
            raise UserError(f"The output {path} holds the input {given}. Name another.")
        if path.resolve().is_relative_to(given.resolve()):
            raise UserError(f"The output {path} lies inside the input {given}. Name another.")
    if path.exists() and not is_ours and (path.is_file() or any(path.iterdir())):
        raise UserError(f"{path} holds something other than {what}. Name a new output.")


def placement(image: Volume, box: Box, voxel_size: VoxelSize | None) -> dict[str, Any]:
    """The attributes of an array that covers this box of the image."""
    attributes: dict[str, Any] = {"image_shape": image.shape, "image_origin": box.start}
    if voxel_size:
        offset_nm = np.multiply(box.start, voxel_size) + (image.offset_nm or 0)
        attributes |= {"resolution": voxel_size, "offset": offset_nm.tolist()}
    return attributes


def zarr_attributes(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "zarr.json").read_bytes()).get("attributes", {})


def mark_zarr_group(folder: Path, stamp: Mapping[str, Any]) -> None:
    group = {"zarr_format": 3, "node_type": "group", "attributes": stamp}
    write_text(folder / "zarr.json", json.dumps(group))


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # as TensorStore reports a full disk
        raise OSError(f"Cannot write to {folder}: {str(error).split(' [')[0]}") from None


def open_zarr_array(folder: Path, **creation: Any) -> Any:
    """With `metadata`, it is created unless it exists. Several processes may try at once."""
    import tensorstore

    spec = {"driver": "zarr3", "kvstore": file_store(folder), **creation}
    return tensorstore.open(spec, create=bool(creation), open=True).result()


def create_zarr_array(
    folder: Path,
    shape: Sequence[int],
    dtype: str,
    chunks: Sequence[int],
    attributes: Mapping[str, Any],
    codecs: Sequence[Any] = _CODECS,
) -> Any:
    metadata = {
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "codecs": codecs,
        "attributes": attributes,
        **({"dimension_names": list("zyxc")[: len(shape)]} if len(shape) >= 3 else {}),
    }
    with writing_to(folder):
        return open_zarr_array(folder, metadata=metadata)


def sharding(chunks: Sequence[int], codecs: Sequence[Any] = _CODECS) -> list[Any]:
    index = [BYTES, {"name": "crc32c"}]
    inner = {"chunk_shape": chunks, "codecs": codecs, "index_codecs": index}
    return [{"name": "sharding_indexed", "configuration": inner}]


def create_sharded_array(
    folder: Path,
    shape: Sequence[int],
    dtype: str,
    shard: Sequence[int],
    attributes: Mapping[str, Any],
) -> Any:
    """A shard is one file. Its chunks, which are read one by one, have sides of about 64."""
    chunks = [next(n for n in range(min(size, 48), size + 1) if size % n == 0) for size in shard]
    return create_zarr_array(folder, shape, dtype, shard, attributes, sharding(chunks))


def write_zarr(view: Any, array: np.ndarray, folder: Path) -> None:
    import tensorstore

    with writing_to(folder), tensorstore.Transaction() as together:  # so each shard is written once
        view.with_transaction(together).write(array).result()


def write_zarr_table(folder: Path, table: np.ndarray, rows: int = _TABLE_ROWS) -> None:
    chunks = (min(max(len(table), 1), rows), *table.shape[1:])
    write_zarr(create_zarr_array(folder, table.shape, table.dtype.name, chunks, {}), table, folder)
