"""How an array is named: `path:dataset`, followed by any options in brackets."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_OPTION = re.compile(r" *\[ *(\d+|scale *= *\d+|equali[sz]e|bad *=[\d ,]+) *\]$")
OPTIONS = "[2], [scale=1], [equalise] and [bad=17 40]"
HEADERS = ("zarr.json", ".zarray", ".zgroup", ".zattrs", "attributes.json", "info")
_MOST_FILES = 100_000  # looked at for changes; more would hold up every dry run


@dataclass(frozen=True)
class Options:
    channel: int | None = None
    scale: int | None = None
    equalise: bool = False
    bad: tuple[int, ...] = ()  # sections


def split_options(reference: str) -> tuple[str, Options]:
    found: dict[str, tuple[int, ...]] = {}
    while match := _OPTION.search(reference):
        key = re.sub("[^a-z]", "", match[1])
        found[key] = (*found.get(key, ()), *map(int, re.findall(r"\d+", match[1])))
        reference = reference[: match.start()]
    channel, scale = found.get("", [None])[0], found.get("scale", [None])[0]
    equalise = "equalise" in found or "equalize" in found
    return reference, Options(channel, scale, equalise, found.get("bad", ()))


def split_reference(reference: str) -> tuple[Path, str | None]:
    """The path and the dataset. Either may hold colons, so the longest existing path wins."""
    text = os.path.expanduser(split_options(reference)[0])
    cuts = [len(text), *(i for i in reversed(range(len(text))) if text[i] == ":")]
    fallback = cuts[1] if len(cuts) > 1 else len(text)
    cut = next((i for i in cuts if os.path.exists(text[:i])), fallback)
    return Path(text[:cut]), text[cut + 1 :].strip("/") or None


def location(reference: str) -> Path:
    """The array's own folder, or else its file."""
    path, dataset = split_reference(reference)
    return path / dataset if dataset and (path / dataset).is_dir() else path


def stamp_of(path: Path) -> str:
    """A digest of the names, sizes and times of an array's files. It reads none of them."""
    files = {"": str(path)}
    if path.is_dir():
        above = (f"{'../' * up}{name}" for up in (1, 2) for name in HEADERS)  # may hold its scale
        names = [*above, *itertools.islice(_files_in(path), _MOST_FILES)]
        files = {name: f"{path}/{name}" for name in names}
    digest = hashlib.sha256()
    for name, file in files.items():
        with suppress(FileNotFoundError):
            facts = os.stat(file)
            digest.update(repr((name, facts.st_size, facts.st_mtime_ns)).encode())
    return digest.hexdigest()[:16]


def _files_in(folder: Path) -> Iterator[str]:
    """In order, and without what file browsers leave behind."""
    for parent, folders, names in os.walk(folder):
        folders[:], below = (
            sorted(name for name in folders if name[0] != "."),
            parent[len(str(folder)) :],
        )
        for name in sorted(names):
            if name in HEADERS or not (name[0] == "." or name in ("Thumbs.db", "desktop.ini")):
                yield f".{below}/{name}"


def version_of(reference: str) -> list[object]:
    """Differs whenever the voxels may, and not when the files are only moved."""
    options = reference.removeprefix(split_options(reference)[0])
    return [split_reference(reference)[1], options, stamp_of(location(reference))]


def without_equalising(reference: str) -> str:
    return re.sub(r"\[ *equali[sz]e *\]", "", reference)
