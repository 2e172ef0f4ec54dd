"""The options of `ffnflow export`."""

from typing import Literal

from ffnflow.settings.base import Fraction, Ids, Nanometres, Settings


class ExportSettings(Settings):
    format: Literal["ome-zarr", "precomputed", "webknossos"] = "ome-zarr"
    """ome-zarr (the default), precomputed, or webknossos for an agglomerate file."""
    kind: Literal["image", "labels"] | None = None
    """image or labels. Needed if neither the file nor its values make that clear."""
    threshold: Fraction | None = None
    """Default: the segmentation's own."""
    meshes: Ids | None = None  # none listed stands for all
    voxel_size: Nanometres | None = None
    """Z,Y,X in nm. Default: the volume's own."""
