"""Volumes that are read a section at a time: multi-page TIFF, and folders of PNG or TIFF files."""

import functools
import itertools
import math
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ffnflow.errors import UserError
from ffnflow.geometry import show
from ffnflow.volumes.formats.stored import Read, Stored, nanometres

TIFF_SUFFIXES = (".tif", ".tiff", ".btf")
_LEAST_CACHE_BYTES = 256 << 20


def by_section(load: Callable[[int], np.ndarray], section_bytes: int, cache_bytes: int) -> Read:
    sections_kept = max(max(cache_bytes, _LEAST_CACHE_BYTES) // section_bytes, 1)
    cached = functools.lru_cache(sections_kept)(load)
    # Cropped copies, or a box would keep all of its sections in memory.
    return lambda at: np.stack([cached(z)[at[1:]].copy() for z in range(at[0].start, at[0].stop)])


def section_files(folder: Path) -> list[Path]:
    from natsort import natsorted

    suffixes = (".png", *TIFF_SUFFIXES)
    files = (file for file in folder.glob("[!.]*") if file.suffix.lower() in suffixes)
    return natsorted(files, key=lambda file: file.name)


def open_sections(files: Sequence[Path], cache_bytes: int) -> Stored:
    first = _read_section(files[0])

    def load(z: int) -> np.ndarray:
        section = _read_section(files[z])
        if (section.shape, section.dtype) != (first.shape, first.dtype):
            raise UserError(
                f"{files[z]} holds {show(section.shape)} {section.dtype}, but {files[0].name} "
                f"{show(first.shape)} {first.dtype}. Keep only the volume's sections in the folder."
            )
        return section

    read = by_section(load, first.nbytes, cache_bytes)
    shape, axes = (len(files), *first.shape), "zyxc"[: first.ndim + 1]
    return Stored(shape, first.dtype, read, {}, axes, is_slow=True, notes=_check_numbers(files))


def _read_section(file: Path) -> np.ndarray:
    import tifffile
    from PIL import Image

    try:
        if file.suffix.lower() in TIFF_SUFFIXES:
            section = tifffile.imread(file)
            if section.ndim > 2 and section.shape[2:] not in ((3,), (4,)):
                raise UserError(
                    f"{file} is a stack of {show(section.shape)}. Name that file itself."
                )
            return section
        Image.MAX_IMAGE_PIXELS = None  # real sections exceed Pillow's guard
        with Image.open(file) as image:
            palette = np.reshape(image.getpalette() or [], (-1, 3))
            is_grey = image.mode == "LA" or (len(palette) and not np.ptp(palette, axis=1).any())
            return np.asarray(image.convert("L") if is_grey else image)
    except (OSError, ValueError, SyntaxError, RuntimeError) as error:
        raise UserError(f"Cannot read the section {file}: {error}") from None


def _check_numbers(files: Sequence[Path]) -> tuple[str, ...]:
    """Refuse a stray file, and note a lost one. Either shifts every section after it."""
    for a, b in itertools.pairwise(files):
        if re.sub(r"\d+", "", a.stem) != re.sub(r"\d+", "", b.stem):
            raise UserError(
                f"{a.parent} holds files of several series, such as {a.name} and {b.name}. Give "
                "each volume a folder of its own."
            )
    numbers = [re.findall(r"\d+", file.stem) for file in files]
    steps = np.diff([int(found[-1]) if found else 0 for found in numbers])
    usual = np.sort(steps)[len(steps) // 2] if len(steps) else 0
    for (a, b), step in zip(itertools.pairwise(files), steps, strict=True):
        if step != usual:
            return (f"In {a.parent}, {b.name} follows {a.name}. Is a section missing?",)
    return ()


def open_tiff(path: Path, cache_bytes: int) -> Stored:
    import tifffile

    with tifffile.TiffFile(path) as file:
        series, attributes = file.series[0], _voxel_size(file)
        offset, pages, plane = series.dataoffset, len(file.pages), series.keyframe
        dtype = np.dtype(file.byteorder + series.dtype.char)
        shape, letters = series.shape, series.axes.lower().replace("s", "c")
        if len(file.series) == pages > 1:  # written page by page, each as an image of its own
            offset, shape, letters = None, (pages, *shape), f"z{letters}"
        elif sum(other.keyframe.shape == plane.shape for other in file.series) > 1:
            raise UserError(f"{path} holds {len(file.series)} stacks. Save it as one.")
        stated = (file.imagej_metadata or {}).get("images", 0)
        if stated * plane.size > math.prod(shape):
            raise UserError(f"{path} is cut short: it should have {stated} images.")
    if "z" not in letters and len(shape) > 2 and (len(shape) > 3 or letters[-1] != "c"):
        letters = f"z{letters[1:]}"  # Fiji often takes sections for times or channels
    if offset is not None:  # uncompressed and in one piece
        array = np.memmap(path, dtype, "r", offset, shape)
        return Stored(shape, dtype, lambda at: np.array(array[at]), attributes, letters)
    opened, turn = functools.cache(lambda: tifffile.TiffFile(path)), threading.Lock()
    each = math.prod(shape[1:]) // plane.size  # pages of a section, if it has channels

    def load(z: int) -> np.ndarray:
        with turn:
            return opened().asarray(key=range(z * each, (z + 1) * each)).reshape(shape[1:])

    if not each:  # all is in one page
        whole = functools.cache(lambda: tifffile.imread(path))
        return Stored(shape, dtype, lambda at: whole()[at], attributes, letters, is_slow=True)
    read = by_section(load, math.prod(shape[1:]) * dtype.itemsize, cache_bytes)
    return Stored(shape, dtype, read, attributes, letters, is_slow=True)


def _voxel_size(file: Any) -> dict[str, Any]:
    import tifffile

    size, fiji = None, file.imagej_metadata or {}
    if file.is_ome:
        images = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        pixels = (images[0] if isinstance(images, list) else images)["Pixels"]
        lengths = [pixels.get(f"PhysicalSize{axis}") for axis in "ZYX"]
        if all(lengths):
            units = [pixels.get(f"PhysicalSize{axis}Unit", "µm") for axis in "ZYX"]
            size = nanometres(lengths, units, "zyx")
    elif "spacing" in fiji:
        per_unit = file.pages.first.resolution
        lengths = [fiji["spacing"], *(float(f"{1 / n:.6g}") for n in per_unit[::-1])]
        units = [fiji.get(f"{axis}unit", fiji.get("unit")) for axis in "zyx"]
        size = nanometres(lengths, units, "zyx")
    return {"resolution": size} if size else {}
