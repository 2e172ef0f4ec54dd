"""The source files of a user's own network, found without importing it."""

import importlib.machinery
import importlib.util
import re
from pathlib import Path

from ffnflow.artifacts.files import content_digest

_IMPORT = re.compile(rb"^\s*(?:from|import) +(\w+)", re.MULTILINE)


def package_of(import_path: str) -> str:
    return re.split("[.:]", import_path)[0]


def code_files(import_path: str | None) -> list[Path]:
    """Its module or package, and whatever those import from the project's folder."""
    if not import_path:
        return []
    package = package_of(import_path)
    files = _in_project(package) or _files_of(importlib.util.find_spec(package))
    for file in files:  # the list grows as it is read
        for name in _IMPORT.findall(file.read_bytes()):
            files += [one for one in _in_project(name.decode()) if one not in files]
    return sorted(files)


def code_digests(import_path: str | None) -> list[str]:
    return [content_digest(file) for file in code_files(import_path)]


def _in_project(package: str) -> list[Path]:
    spec = importlib.machinery.PathFinder.find_spec(package, [str(Path.cwd())])
    return [file.relative_to(Path.cwd()) for file in _files_of(spec)]


def _files_of(spec: importlib.machinery.ModuleSpec | None) -> list[Path]:
    if spec and (folders := spec.submodule_search_locations):
        return [file for folder in folders for file in Path(folder).rglob("*.py")]
    return [Path(spec.origin)] if spec and spec.origin and spec.has_location else []
