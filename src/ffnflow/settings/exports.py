"""The options of `ffnflow export`."""

from typing import Literal

from ffnflow.settings.base import Ids, Nanometres, Settings, Share

FORMATS = ("ome-zarr", "precomputed", "webknossos")


class ExportSettings(Settings):
    format: Literal["ome-zarr", "precomputed", "webknossos"] = "ome-zarr"
    kind: Literal["image", "labels"] | None = None
    threshold: Share | None = None
    meshes: Ids | None = None  # none listed stands for all
    voxel_size: Nanometres | None = None
