"""TIFF stacks, in one file or in a file for each section, with ImageJ's or OME's calibration."""

import functools
import math
import re
import struct
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ffnflow.errors import UserError
from ffnflow.volumes.formats.ome_tiff import OmeHeader, read_ome_header
from ffnflow.volumes.formats.sections import by_section, open_sections
from ffnflow.volumes.formats.stored import Stored, nanometres


def open_tiff(path: Path, cache_bytes: int) -> Stored:
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            _check_length(file, path)
            header = _ome_header(file, path)
            if header and len(header.files) > 1:
                sections = _open_set(header, cache_bytes)
                return replace(sections, linked=(*sections.linked, *header.files))
            stack = _open_stack(file, path, cache_bytes)
            if header is None:
                return replace(stack, attributes=_imagej_place(file))
            _check_planes(file.series[0], header, path)
            return _with_header(stack, header)
    except struct.error:
        raise UserError(f"{path} is cut short. Copy it again.") from None


def open_tiff_sections(files: Sequence[Path], cache_bytes: int) -> Stored:
    """A folder's files. If they are OME-TIFF, their header may list them and state their size."""
    import tifffile

    try:
        with tifffile.TiffFile(files[0]) as file:
            header = _ome_header(file, files[0])
    except struct.error:
        raise UserError(f"{files[0]} is cut short. Copy it again.") from None
    if header is None:
        return open_sections(files, cache_bytes)
    were_renamed = len(header.files) == len(files) and not set(header.files) & set(files)
    if len(header.files) < 2 or were_renamed:
        return _with_header(open_sections(files, cache_bytes), header)
    if strays := sorted(set(files) - set(header.files)):
        raise UserError(
            f"{strays[0]} is not among the files that the header of {files[0].name} lists. Give "
            "each volume a folder of its own."
        )
    return _open_set(header, cache_bytes)


def _ome_header(file: Any, path: Path) -> OmeHeader | None:
    return read_ome_header(file.ome_metadata, path) if file.is_ome else None


def _with_header(stored: Stored, header: OmeHeader) -> Stored:
    attributes = {"resolution": header.resolution} if header.resolution else {}
    return replace(stored, attributes=attributes, linked=header.companions)


def _open_set(header: OmeHeader, cache_bytes: int) -> Stored:
    files = header.files
    if missing := [file for file in files if not file.is_file()]:
        raise UserError(
            f"Of the {len(files)} files that the OME header lists, {len(missing)} cannot be found, "
            f"such as {missing[0]}. Copy them too."
        )
    if len(files) != header.sections:
        raise UserError(
            f"{files[0]} is one of {len(files)} files that share {header.sections} sections. Save "
            "the volume as one file, or as one for each section."
        )
    return _with_header(open_sections(files, cache_bytes), header)


def _check_planes(series: Any, header: OmeHeader, path: Path) -> None:
    """tifffile fills in zeros for the planes of an OME-TIFF that it does not find."""
    plane = series.keyframe.imagelength * series.keyframe.imagewidth
    if series.size < header.sections * plane or any(page is None for page in series.pages):
        raise UserError(
            f"{path} lacks some of the {header.sections} sections that its OME header states, or "
            "the header places them in another file."
        )


def _check_length(file: Any, path: Path) -> None:
    """tifffile takes the pages that it finds for all that there are."""
    handle, pages = file.filehandle, len(file.pages)
    stated = (file.imagej_metadata or {}).get("images") if pages else None
    refusal = UserError(
        f"{path} is cut short: it should have {stated or f'at least {pages + 1}'} images."
    )
    if not pages:
        raise refusal
    handle.seek(file.pages.next_page_offset)
    if any(handle.read(file.tiff.offsetsize)):  # the last page points to a further one
        raise refusal
    last = file.pages[pages - 1]
    ends = np.add(last.dataoffsets, last.databytecounts)
    if ends.max(initial=0) > handle.size:
        raise UserError(f"{path} is cut short, in the middle of image {pages}.")
    if stated and stated * file.series[0].keyframe.size > file.series[0].size:
        raise refusal


def _open_stack(file: Any, path: Path, cache_bytes: int) -> Stored:
    import tifffile

    series = file.series[0]
    offset, pages, plane = series.dataoffset, len(file.pages), series.keyframe
    dtype = np.dtype(file.byteorder + series.dtype.char)
    shape, letters = series.shape, series.axes.lower()
    if len(file.series) == pages > 1:  # written page by page, each as an image of its own
        offset, shape, letters = None, (pages, *shape), f"z{letters}"
    elif sum(other.keyframe.shape == plane.shape for other in file.series) > 1:
        raise UserError(f"{path} holds {len(file.series)} stacks. Save it as one.")
    images = math.prod(shape) // plane.size
    is_whole = images <= pages if offset is None else offset + series.nbytes <= file.filehandle.size
    if not is_whole:
        raise UserError(f"{path} is cut short: it should have {images} images.")
    axes, is_rgb = _axes(letters), letters.endswith("s")
    if offset is not None:  # uncompressed and in one piece
        array = np.memmap(path, dtype, "r", offset, shape)
        return Stored(shape, dtype, lambda at: np.array(array[at]), {}, axes, is_rgb=is_rgb)
    opened, turn = functools.cache(lambda: tifffile.TiffFile(path)), threading.Lock()
    each = images // shape[0]  # pages of a section, if it has channels
    chosen = None if len(file.series) == pages else 0  # an OME header may reorder the pages

    def load(z: int) -> np.ndarray:
        with turn:
            keys = range(z * each, (z + 1) * each)
            return opened().asarray(key=keys, series=chosen).reshape(shape[1:])

    if each:
        read = by_section(load, math.prod(shape[1:]) * dtype.itemsize, cache_bytes)
        return Stored(shape, dtype, read, {}, axes, is_slow=True, is_rgb=is_rgb)
    whole = functools.cache(lambda: tifffile.imread(path))  # all is in one page
    return Stored(shape, dtype, lambda at: whole()[at], {}, axes, is_slow=True, is_rgb=is_rgb)


def _axes(letters: str) -> str | None:
    """From tifffile's, where q is an axis without a name, and s holds a pixel's samples."""
    if letters in ("qqyx", "qsyx"):
        return None
    letters = letters.replace("s", "c")
    if "z" in letters or letters in ("yx", "yxc"):
        return letters
    return f"z{letters[1:]}"  # Fiji often takes sections for times or channels


def _imagej_place(file: Any) -> dict[str, Any]:
    """ImageJ omits a spacing of 1, and origins of 0. An origin is the pixel that lies at 0."""
    fiji = file.imagej_metadata or {}
    per_unit_xy = file.pages.first.resolution
    if "unit" not in fiji or not all(per_unit_xy):
        return {}
    lengths = [fiji.get("spacing", 1), *map(_pixel_size, per_unit_xy[::-1])]
    units = [_unescaped(fiji.get(f"{axis}unit", fiji["unit"])) for axis in "zyx"]
    if not (size := nanometres(lengths, units, "zyx")):
        return {}
    origin = [fiji.get(f"{axis}origin", 0) for axis in "zyx"]
    offset = {"offset": (0 - np.multiply(origin, size)).tolist()} if any(origin) else {}
    return {"resolution": size, **offset}


def _pixel_size(per_unit: float) -> float:
    """ImageJ cuts pixels per unit to six decimals. This is the shortest number that gives them."""
    sizes = [float(f"{1 / per_unit:.{digits}g}") for digits in range(1, 9)]
    fitting = (n for n in sizes if math.isclose(1 / n, per_unit, rel_tol=1e-6, abs_tol=1e-6))
    return next(fitting)


def _unescaped(unit: Any) -> str:
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), str(unit))
