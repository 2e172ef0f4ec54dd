"""Volumes that are read a section at a time, as are folders of PNG or TIFF files."""

import functools
import itertools
import re
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ffnflow.errors import UserError
from ffnflow.geometry import show
from ffnflow.volumes.formats.stored import Read, Stored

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
    in_order = natsorted(files, key=lambda file: file.name)
    if in_order:
        _check_numbers(in_order)
    return in_order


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
    return Stored(shape, first.dtype, read, {}, axes, is_slow=True, is_rgb=first.ndim == 3)


def _read_section(file: Path) -> np.ndarray:
    import tifffile
    from PIL import Image

    try:
        if file.suffix.lower() in TIFF_SUFFIXES:
            section = tifffile.imread(file, is_ome=False)  # or it would read the whole set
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
    except (OSError, ValueError, SyntaxError, RuntimeError, LookupError, struct.error) as error:
        raise UserError(f"Cannot read the section {file}: {error}") from None


def _check_numbers(files: Sequence[Path]) -> None:
    """Refuse a stray file or a lost one. Either shifts every section after it."""
    for a, b in itertools.pairwise(files):
        if re.sub(r"\d+", "", a.stem) != re.sub(r"\d+", "", b.stem):
            raise UserError(
                f"{a.parent} holds files of several series, such as {a.name} and {b.name}. Give "
                "each volume a folder of its own."
            )
    # A name may hold several numbers. One that rises in equal steps is the section's.
    numbers = [list(map(int, re.findall(r"\d+", file.stem))) for file in files]
    all_steps = [
        [after - before for before, after in itertools.pairwise(column)]
        for column in zip(*numbers, strict=False)
    ]
    if len(files) == 1 or any(min(steps) == max(steps) > 0 for steps in all_steps):
        return
    steps = next((steps for steps in all_steps if any(steps)), [0])
    if 0 in steps:
        a, b = files[steps.index(0) :][:2]
        raise UserError(
            f"In {a.parent}, {a.name} and {b.name} have the same number. Keep one file for each "
            "section, and number them in order."
        )
    gaps = [i for i, step in enumerate(steps) if step > min(steps)]
    a, b = files[gaps[0] :][:2]
    more = f", and there are {len(gaps) - 1} more gaps" if len(gaps) > 1 else ""
    raise UserError(
        f"In {a.parent}, {b.name} follows {a.name}{more}. Add what is missing; for a section that "
        "was lost, add a copy of its neighbour. If none is missing, number the files anew."
    )
