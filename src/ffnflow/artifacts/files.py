"""What files and folders hold: told quickly by their listing, or exactly by a digest."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from ffnflow.volumes.references import HEADERS

_MOST_BYTES = 1 << 31  # more is too much to read twice
_CLUTTER = ("Thumbs.db", "desktop.ini")

Entry = tuple[str, int, int]  # a file's name below the path, its size, and its time in ns


def listing(path: Path) -> Iterator[Entry]:
    """In order, and without what file browsers leave behind. Nothing, if the path is absent."""
    if path.is_file():
        yield "", path.stat().st_size, path.stat().st_mtime_ns
    for parent, folders, names in os.walk(path, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name in HEADERS or not (name.startswith(".") or name in _CLUTTER):
                facts = os.stat(f"{parent}/{name}")
                yield f".{parent.removeprefix(str(path))}/{name}", facts.st_size, facts.st_mtime_ns


def listing_digest(entries: Iterator[Entry]) -> str:
    digest = hashlib.sha256()
    for entry in entries:
        digest.update(repr(entry).encode())
    return digest.hexdigest()[:16]


def content_digest(path: Path) -> str:
    """For a very large file or folder, the listing stands in for the content."""
    if any(size > _MOST_BYTES for size in itertools.accumulate(one[1] for one in listing(path))):
        return listing_digest(listing(path))
    digest = hashlib.sha256()
    for name, _, _ in listing(path):
        with (path / name).open("rb") as file:
            digest.update(os.fsencode(name) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def inventory(path: Path) -> list[int]:
    """The number of files, and their bytes."""
    sizes = [size for _, size, _ in listing(path)]
    return [len(sizes), sum(sizes)]
