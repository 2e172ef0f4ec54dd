"""HDF5, with the conventions of CREMI, Fiji, ilastik and NeuroProof."""

import json
import math
import os
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from ffnflow.errors import UserError
from ffnflow.volumes.formats.stored import (
    MAIN_ARRAY,
    Stored,
    axis_letters,
    choose,
    in_zyx_nm,
    nanometres,
)

_LARGEST_QUICK_CHUNK = 1 << 24  # voxels


def open_hdf5(path: Path, dataset: str | None, cache_bytes: int) -> Stored:
    import hdf5plugin  # noqa: F401  (it registers Blosc, LZ4, Zstandard and more)

    file = h5py.File(path, "r", rdcc_nbytes=cache_bytes, rdcc_nslots=10007, rdcc_w0=0)
    has_supervoxels = "stack" in file and "transforms" in file
    dataset = dataset or file.attrs.get(MAIN_ARRAY) or ("stack" if has_supervoxels else None)
    if dataset is None or not isinstance(file.get(dataset), h5py.Dataset):
        names: list[str] = []
        file.visit(names.append)
        dataset = choose(path, dataset, [n for n in names if isinstance(file[n], h5py.Dataset)])
    array = file[dataset]
    shared = {key: file.attrs[key] for key in ("resolution", "voxel_size") if key in file.attrs}
    axes = _axes(array)
    attributes = in_zyx_nm(shared | dict(array.attrs), axes)
    if "element_size_um" in attributes and not attributes.keys() & {"resolution", "voxel_size"}:
        size = attributes["element_size_um"].astype(str).astype(float)  # float32's own digits
        if (size != 1).any():  # what Fiji writes if it was never told
            attributes["resolution"] = nanometres(size, "um", "zyx"[-len(size) :])
    is_slow = math.prod(array.chunks or ()) > _LARGEST_QUICK_CHUNK
    stored = Stored(array.shape or (), array.dtype, array.__getitem__, attributes, axes)
    stored = replace(stored, is_slow=is_slow, linked=_linked_files(array, path))
    if has_supervoxels and dataset == "stack":
        return _as_neurons(stored, file["transforms"][:], path)
    return stored


def _linked_files(array: h5py.Dataset, path: Path) -> tuple[Path, ...]:
    """The files behind an external link, a virtual dataset or external storage. Their names stay
    relative if `path` is, so that they are the same in a copy of the project."""
    home = Path(array.file.filename)
    sources = array.virtual_sources() if array.is_virtual else []
    files = {home, *(home.parent / one.file_name for one in sources if one.file_name != ".")}
    files |= {Path(name) for name, *_ in array.external or ()}
    named = {path.parent / os.path.relpath(file, path.parent) for file in files}
    return tuple(sorted(named - {path}))


def _axes(array: h5py.Dataset) -> str | None:
    if "axistags" in array.attrs:
        return axis_letters(axis["key"] for axis in json.loads(array.attrs["axistags"])["axes"])
    return axis_letters(axis.label for axis in array.dims) if array.shape else None


def _as_neurons(stack: Stored, transforms: np.ndarray, path: Path) -> Stored:
    supervoxels, neurons = transforms[np.argsort(transforms[:, 0])].T

    def read(at: tuple[slice, ...]) -> np.ndarray:
        ids = stack.read_slices(at)
        rows = np.searchsorted(supervoxels, ids.astype(supervoxels.dtype))
        rows = rows.clip(max=len(neurons) - 1)
        missing = (supervoxels[rows] != ids) & (ids != 0)
        if missing.any():
            raise UserError(f"{path}: supervoxel {ids[missing][0]} is not in `transforms`.")
        return np.where(ids != 0, neurons[rows], 0)

    note = f"{path}: the supervoxels of `stack` are mapped to neurons by its `transforms`."
    return replace(stack, dtype=neurons.dtype, read_slices=read, notes=(note,))
