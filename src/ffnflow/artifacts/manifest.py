"""The manifest of a set of coordinate shards. Readers trust it, never a glob."""

from typing import Any

from ffnflow.artifacts.documents import Document


class Manifest(Document):
    kind = "coordinates"

    volumes: list[str]
    shards: dict[str, int]  # file name beside the manifest: its records, in reading order
    available: dict[str, int]  # class: voxels that could be drawn
    drawn: dict[str, int]  # class: its records
    rules: dict[str, Any]  # the settings of the draw, with the margin
    digest: str  # of the records, whatever compressed them
