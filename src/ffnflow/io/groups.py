"""Outputs of several arrays: an HDF5 file if the name says so, and else a Zarr 3 group."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ffnflow.errors import UserError
from ffnflow.geometry import Box, VoxelSize
from ffnflow.io.atomic import write_text
from ffnflow.io.documents import FORMAT_VERSION
from ffnflow.io.volumes import MAIN_ARRAY, Volume
from ffnflow.settings.base import canonical_json

_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
_ZARR_SUFFIXES = (".zarr", "")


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
            names = {child.name for child in path.iterdir()} - {"zarr.json", ".snakemake_timestamp"}
        else:
            return None
        ours = stamp.get("format") == f"ffnflow {self.kind}" and names <= set(self.arrays)
        return stamp["made_from"] if ours else None

    def check_output(self, path: Path, image: Path) -> None:
        """Only an earlier output may be replaced, and never one that is being read."""
        if not is_hdf5(path) and path.suffix.lower() not in _ZARR_SUFFIXES:
            raise UserError(f"Name the output like out.zarr or out.h5, not {path.name}.")
        if image.resolve().is_relative_to(path.resolve()):
            raise UserError(f"The output {path} holds the input {image}. Name another.")
        if path.exists() and self.made_from(path) is None:
            raise UserError(f"{path} holds something other than a {self.kind}. Name a new output.")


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


def open_zarr_array(folder: Path, **creation: Any) -> Any:
    import tensorstore

    store = {"driver": "file", "path": f"{folder.resolve()}/"}
    spec = {"driver": "zarr3", "kvstore": store, **creation}
    return tensorstore.open(spec, create=bool(creation), open=not creation).result()


def create_zarr_array(
    folder: Path,
    shape: Sequence[int],
    dtype: str,
    chunks: Sequence[int],
    attributes: Mapping[str, Any],
) -> Any:
    metadata = {
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "codecs": [{"name": "zstd", "configuration": {"level": 1}}],
        "attributes": attributes,
        **({"dimension_names": list("zyxc")[: len(shape)]} if len(shape) >= 3 else {}),
    }
    return open_zarr_array(folder, metadata=metadata)


def write_zarr(view: Any, array: np.ndarray, folder: Path) -> None:
    try:
        view.write(array).result()
    except ValueError as error:  # as TensorStore reports a full disk
        raise OSError(f"Cannot write to {folder}: {str(error).split(' [')[0]}") from None
