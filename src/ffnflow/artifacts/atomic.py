"""Writes that a reader sees whole or not at all."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PARTIAL = ".partial"


def _partial_name(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{_PARTIAL}")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a file name to write to. It takes the place of `path` if the block succeeds."""
    partial = _partial_name(path)
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())  # a node may be lost just after the rename
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Like `atomic_path`, for a folder. The caller makes sure that an existing one may go."""
    partial, old = _partial_name(path), _partial_name(path)
    try:
        partial.mkdir()
        yield partial
        if path.exists():
            path.rename(old)
        partial.rename(path)
    finally:
        for folder in (partial, old):
            shutil.rmtree(folder, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    """An unchanged file keeps its time, so that Snakemake sees no reason to rerun."""
    content = text.encode()
    if not (path.is_file() and path.read_bytes() == content):
        with atomic_path(path) as partial:
            partial.write_bytes(content)


def remove_partial_files(folder: Path, name: str = "") -> None:
    """Clear up after a killed writer of the folder, or of one name. No other may be at work."""
    for partial in folder.glob(f".{glob.escape(name) or '*'}.{'?' * 8}{_PARTIAL}"):
        partial.unlink()
