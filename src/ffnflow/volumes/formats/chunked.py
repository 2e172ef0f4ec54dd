"""Zarr 2 and 3, OME-Zarr, N5 and Neuroglancer precomputed, all through TensorStore."""

import itertools
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ffnflow.errors import UserError
from ffnflow.volumes.formats.stored import (
    MAIN_ARRAY,
    Stored,
    axis_letters,
    choose,
    file_store,
    in_zyx_nm,
    nanometres,
    pick_level,
)
from ffnflow.volumes.references import HEADERS

_UNPACKERS = {
    ".gz": "gunzip",
    ".br": "brotli -dj",
    ".zstd": "unzstd",
    ".xz": "unxz",
    ".bz2": "bunzip2",
}


def is_chunked(folder: Path) -> bool:
    return any((folder / name).is_file() for name in HEADERS)


def open_chunked(path: Path, dataset: str | None, scale: int | None, cache_bytes: int) -> Stored:
    folder = path / (dataset or _attributes(path).get(MAIN_ARRAY, ""))
    if (folder / "info").is_file():
        return _open_precomputed(folder, scale, cache_bytes)
    if not (_driver(folder) or _levels(folder)):
        folder = path / choose(path, dataset, [str(one.relative_to(path)) for one in _arrays(path)])
    if levels := _levels(folder):
        folder = pick_level(folder, levels, scale)
    driver = _driver(folder)
    array = _open({"driver": driver}, folder, cache_bytes)
    axes, attributes = _of_n5(folder, array) if driver == "n5" else _of_zarr(folder, array)
    stored = _stored(array, attributes, axes, len(levels))
    if all(child.name in HEADERS for child in folder.iterdir()):
        note = f"{folder} holds no chunks, so it is blank. Is the copy complete?"
        return replace(stored, notes=(note,))
    return stored


def _json(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _attributes(folder: Path) -> dict[str, Any]:
    of_zarr3 = _json(folder / "zarr.json").get("attributes", {})
    return _json(folder / "attributes.json") | _json(folder / ".zattrs") | of_zarr3


def _driver(folder: Path) -> str | None:
    """TensorStore's driver for the folder, or None unless it is an array."""
    if (folder / ".zarray").is_file():
        return "zarr"
    if _json(folder / "zarr.json").get("node_type") == "array":
        return "zarr3"
    return "n5" if "dimensions" in _json(folder / "attributes.json") else None


def _multiscale(folder: Path) -> dict[str, Any]:
    attributes = _attributes(folder)
    return attributes.get("ome", attributes).get("multiscales", [{}])[0]


def _levels(folder: Path) -> list[Path]:
    listed = [folder / level["path"] for level in _multiscale(folder).get("datasets", ())]
    return listed or list(itertools.takewhile(_driver, (folder / f"s{n}" for n in range(99))))


def _arrays(folder: Path, depth: int = 6) -> list[Path]:
    """The arrays and pyramids below a folder. N5 does not mark groups, so all are searched."""
    if _driver(folder) or _levels(folder):
        return [folder]
    children = sorted(filter(Path.is_dir, folder.iterdir())) if depth else []
    return [array for child in children for array in _arrays(child, depth - 1)]


def _open(spec: dict[str, Any], folder: Path, cache_bytes: int) -> Any:
    import tensorstore

    cache = {"context": {"cache_pool": {"total_bytes_limit": cache_bytes}}}
    spec = spec | cache | {"kvstore": file_store(folder), "recheck_cached_data": "open"}
    return tensorstore.open(spec, read=True).result().translate_to[0]


def _stored(array: Any, attributes: dict[str, Any], axes: str | None, levels: int) -> Stored:
    dtype = array.dtype.numpy_dtype
    return Stored(
        array.shape, dtype, lambda at: array[at].read().result(), attributes, axes, levels
    )


def _of_zarr(folder: Path, array: Any) -> tuple[str | None, dict[str, Any]]:
    attributes = _attributes(folder)
    for group in folder.resolve().parents[:2]:
        pyramid = _multiscale(group)
        for level in pyramid.get("datasets", ()):
            if (group / level["path"]).resolve() == folder.resolve():
                axes, place = _of_ome(pyramid, level)
                return axes, (attributes | place if place else in_zyx_nm(attributes, axes))
    names = attributes.get("_ARRAY_DIMENSIONS") or attributes.get("axis_names")
    axes = axis_letters(names or array.domain.labels)
    return axes, in_zyx_nm(attributes, axes)


def _of_ome(pyramid: dict[str, Any], level: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """A level's axes and place. Versions before 0.3 have five axes, and before 0.4 no units."""
    given = pyramid.get("axes", "tczyx")
    listed = [axis if isinstance(axis, dict) else {"name": axis} for axis in given]
    axes = axis_letters(axis["name"] for axis in listed)
    units = [axis.get("unit") for axis in listed]
    size, offset = np.ones(len(listed)), np.zeros(len(listed))
    for owner in (level, pyramid):
        for step in owner.get("coordinateTransformations", ()):
            size = size * step.get("scale", 1)
            offset = offset * step.get("scale", 1) + step.get("translation", 0)
    resolution = nanometres(size, units, axes) if axes else None
    if not axes or not resolution:
        return axes, {}
    place = {"offset": nanometres(offset, units, axes)} if offset.any() else {}
    return axes, {"resolution": resolution, **place}


def _of_n5(folder: Path, array: Any) -> tuple[str | None, dict[str, Any]]:
    """Axes and attributes. N5 lists x first, and a pyramid may size its first level alone."""
    own, parent = _attributes(folder), _attributes(folder.resolve().parent)
    attributes = {key: parent[key] for key in parent.keys() & {"offset", "units"}} | own
    axes = axis_letters(own.get("axes")) or "xyzc"[: array.rank]
    if own.get("isLabelMultiset"):
        raise UserError(f"{folder} is a Paintera label multiset. Export it as plain labels.")
    listed = {f"s{n}": factors for n, factors in enumerate(parent.get("scales", ()))}
    level_factors = own.get("downsamplingFactors") or listed.get(folder.name, 1)
    for stated in (parent, own):
        if size := stated.get("pixelResolution") or stated.get("resolution"):
            if isinstance(size, dict):
                size, attributes["units"] = size["dimensions"], size["unit"]
            is_of_first_level = stated is parent or "pixelResolution" in stated
            factors = level_factors if is_of_first_level else 1
            attributes["resolution"] = np.multiply(size, factors)
    return axes, in_zyx_nm(attributes, axes)


def _open_precomputed(folder: Path, scale: int | None, cache_bytes: int) -> Stored:
    levels = _json(folder / "info")["scales"]
    level = pick_level(folder, levels, scale)
    # TensorStore would take every chunk that it does not find for zeros.
    chunks = folder / level["key"]
    names = os.listdir(chunks) if chunks.is_dir() else []
    suffixes = {os.path.splitext(name)[1] for name in names if name[0] != "."}
    if not suffixes:
        raise UserError(f"{chunks} holds no chunks. Is the copy complete?")
    if suffix := min(suffixes & _UNPACKERS.keys(), default=None):
        raise UserError(
            f"Chunks in {chunks} are {suffix} files, as CloudVolume writes them to a disk. Unpack "
            f"them with `{_UNPACKERS[suffix]}`, or write with compress=False."
        )
    spec = {"driver": "neuroglancer_precomputed", "scale_index": scale or 0}
    offset = np.multiply(level.get("voxel_offset", 0), level["resolution"])
    attributes = in_zyx_nm({"resolution": level["resolution"], "offset": offset}, "xyz")
    return _stored(_open(spec, folder, cache_bytes), attributes, "xyzc", len(levels))
