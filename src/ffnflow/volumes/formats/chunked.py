"""Zarr 2 and 3, OME-Zarr, N5 and Neuroglancer precomputed, all through TensorStore."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ffnflow.errors import UserError
from ffnflow.volumes.formats import chunk_files
from ffnflow.volumes.formats.lookups import assignment_of, by_assignment
from ffnflow.volumes.formats.metadata import attributes_of, driver_of, json_in, levels_of
from ffnflow.volumes.formats.n5 import describe_n5, xml_of
from ffnflow.volumes.formats.ome_zarr import ome_level_of
from ffnflow.volumes.formats.stored import (
    MAIN_ARRAY,
    Stored,
    axis_letters,
    choose,
    file_store,
    in_zyx_nm,
    named_axes,
    pick_level,
    place_by_centre,
)
from ffnflow.volumes.formats.webknossos import cut_to_its_layer
from ffnflow.volumes.references import HEADERS


def is_chunked(folder: Path) -> bool:
    return any((folder / name).is_file() for name in HEADERS)


def open_chunked(path: Path, dataset: str | None, scale: int | None, cache_bytes: int) -> Stored:
    folder = path / (dataset or attributes_of(path).get(MAIN_ARRAY, ""))
    if (folder / "info").is_file():
        return _open_precomputed(folder, scale, cache_bytes)
    if not _is_volume(folder):
        folder = path / choose(path, dataset, [str(one.relative_to(path)) for one in _arrays(path)])
    if "painteraData" in attributes_of(folder):
        folder = folder / "data"
    if levels := levels_of(folder):
        folder = pick_level(folder, levels, scale)
    if attributes_of(folder).get("isLabelMultiset"):
        raise UserError(
            f"{folder} is a Paintera label multiset. Export it as plain labels, with "
            "`paintera-convert to-scalar --consider-fragment-segment-assignment`."
        )
    array, absence = _open_array(folder, cache_bytes)
    stored = replace(_described(folder, array), levels=len(levels), absence=absence)
    return _with_proofreading(cut_to_its_layer(stored, folder), folder)


def _is_volume(folder: Path) -> bool:
    return bool(driver_of(folder) or levels_of(folder) or "painteraData" in attributes_of(folder))


def _arrays(folder: Path, depth: int = 6) -> list[Path]:
    """The arrays and pyramids below a folder. N5 does not mark groups, so all are searched."""
    if _is_volume(folder):
        return [folder]
    children = sorted(filter(Path.is_dir, folder.iterdir())) if depth else []
    return [array for child in children for array in _arrays(child, depth - 1)]


def _open_array(folder: Path, cache_bytes: int) -> tuple[Any, str | None]:
    """A Zarr or N5 array, and the refusal to give if it has no chunks."""
    if not (driver := driver_of(folder)):
        raise UserError(f"The array {folder} is missing, or its header is. Is the copy complete?")
    spec: dict[str, Any] = {"driver": driver}
    names = chunk_files.sample_files(folder)
    if driver == "zarr" and (separator := chunk_files.separator_of_zarr2(folder, names)):
        header = json_in(folder / ".zarray")
        if separator != header.get("dimension_separator", "."):
            corrected = header | {"dimension_separator": separator}
            spec |= {"metadata": corrected, "assume_metadata": True, "open": True}
    return _open(spec, folder, cache_bytes), chunk_files.absence_of_array(folder, driver, names)


def _open(spec: dict[str, Any], folder: Path, cache_bytes: int) -> Any:
    import tensorstore

    cache = {"context": {"cache_pool": {"total_bytes_limit": cache_bytes}}}
    spec = spec | cache | {"kvstore": file_store(folder), "recheck_cached_data": "open"}
    return tensorstore.open(spec, read=True).result().translate_to[0]


def _stored(array: Any, attributes: dict[str, Any], axes: str | None) -> Stored:
    dtype = array.dtype.numpy_dtype
    return Stored(array.shape, dtype, lambda at: array[at].read().result(), attributes, axes)


def _described(folder: Path, array: Any) -> Stored:
    """With the axes and place of the most exact convention that the array follows."""
    own, is_n5, level = attributes_of(folder), driver_of(folder) == "n5", ome_level_of(folder)
    axes, place = None, {}
    if level and ("axes" in level.pyramid or not is_n5) and len(level.axes) == array.rank:
        axes, place = level.letters, level.place()
        if axes and is_n5 and axes.endswith("x"):
            axes = axes[::-1]
    transform = own.get("transform") or (level and level.entry.get("transform"))
    if not place and isinstance(transform, dict) and "scale" in transform:
        axes, place = _of_transform(transform, is_n5)
    if place:
        attributes = {key: own[key] for key in own.keys() - {"offset", "voxel_size"}} | place
    elif is_n5:
        axes, attributes = describe_n5(folder)
    else:
        axes = axes or named_axes(own) or axis_letters(array.domain.labels)
        attributes = in_zyx_nm(own, axes)
    xml = xml_of(folder)
    stored = _stored(array, attributes, axes)
    return replace(stored, holds_ids=bool(level and level.holds_ids), linked=(xml,) if xml else ())


def _of_transform(transform: dict[str, Any], is_n5: bool) -> tuple[str | None, dict[str, Any]]:
    """Read OpenOrganelle's. It places centres, and lists axes as NumPy does unless in order F."""
    if not (listed := axis_letters(transform["axes"])):
        return None, {}
    size, centre = transform["scale"], transform.get("translate")
    place = place_by_centre(size, centre, transform["units"], listed)
    as_in_numpy = listed[::-1] if transform.get("order") == "F" else listed
    return as_in_numpy[::-1] if is_n5 else as_in_numpy, place


def _with_proofreading(fragments: Stored, folder: Path) -> Stored:
    name = assignment_of(folder.absolute())
    if not name or not _has_rows(Path(name)):
        return fragments
    path = Path(name) if folder.is_absolute() else Path(os.path.relpath(name))
    table, absence = _open_array(path, 0)
    if table.size and absence:
        raise UserError(absence)
    rows = table if driver_of(path) == "n5" else table.T
    neurons = by_assignment(fragments, lambda: rows.read().result(), str(path))
    return replace(neurons, linked=(*fragments.linked, path))


def _has_rows(table: Path) -> bool:
    """Paintera's may be absent, an empty folder, or an array of no size."""
    return any(table.glob("*")) and 0 not in attributes_of(table).get("dimensions", ())


def _open_precomputed(folder: Path, scale: int | None, cache_bytes: int) -> Stored:
    info = json_in(folder / "info")
    level = pick_level(folder, info["scales"], scale)
    spec = {"driver": "neuroglancer_precomputed", "scale_index": scale or 0}
    offset = np.multiply(level.get("voxel_offset", 0), level["resolution"])
    attributes = in_zyx_nm({"resolution": level["resolution"], "offset": offset}, "xyz")
    chunks = folder / level["key"]
    is_elsewhere = ".." in Path(level["key"]).parts
    return replace(
        _stored(_open(spec, folder, cache_bytes), attributes, "xyzc"),
        levels=len(info["scales"]),
        absence=chunk_files.absence_of_scale(chunks, level),
        holds_ids=info.get("type") == "segmentation",
        linked=(Path(os.path.normpath(chunks)),) if is_elsewhere else (),
    )
