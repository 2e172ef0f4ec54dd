"""The manifest of a set of coordinate shards. Readers trust it, never a glob."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ffnflow.artifacts.documents import read_json, write_json


@dataclass(frozen=True)
class Manifest:
    volumes: list[str]
    shards: dict[str, int]  # file name beside the manifest: its records, in reading order
    available: dict[str, int]  # class: voxels that could be drawn
    drawn: dict[str, int]  # class: its records
    rules: dict[str, Any]  # the settings of the draw, with the margin
    digest: str  # of the records, whatever compressed them

    def write(self, path: Path) -> None:
        write_json(path, "coordinates", asdict(self))

    @staticmethod
    def read(path: Path) -> "Manifest":
        return Manifest(**read_json(path, "coordinates"))
