"""Volumes as layers of a Neuroglancer that is served on loopback."""

import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ffnflow.errors import UserError
from ffnflow.geometry import Box, VoxelSize, show
from ffnflow.log import log
from ffnflow.volumes.labelled import check_labels
from ffnflow.volumes.preparation import sample_of
from ffnflow.volumes.references import split_reference
from ffnflow.volumes.volume import Volume, open_volume

_LOOPBACK = "127.0.0.1"
_MOST_MESHED = 1 << 26  # voxels; Neuroglancer meshes only what is in memory


class _Voxels:
    """A volume in a type that Neuroglancer reads. It draws no signed labels."""

    def __init__(self, volume: Volume, is_labels: bool) -> None:
        self._volume, self.shape = volume, volume.shape
        self.dtype = np.dtype(f"u{volume.dtype.itemsize}") if is_labels else volume.dtype
        if not is_labels and self.dtype not in ("u1", "u2"):
            self.dtype = np.dtype("f4")

    def __getitem__(self, at: tuple[slice, ...]) -> np.ndarray:
        return self._volume.read(Box.of_slices(at)).astype(self.dtype)


@contextmanager
def serving(
    image: str, labels: Mapping[str, str], port: int = 0, voxel_size: VoxelSize | None = None
) -> Iterator[str]:
    """Serve the volumes, and yield the address. `labels` are references, by layer name."""
    try:
        import neuroglancer
    except ImportError:
        raise UserError("view needs Neuroglancer. Install ffnflow's extra `view`.") from None
    grey = open_volume(image)
    if voxel_size:
        grey = replace(grey, attributes={**grey.attributes, "resolution": voxel_size})
    layers = {name: check_labels(open_volume(reference)) for name, reference in labels.items()}
    for volume in layers.values():
        if volume.voxel_size and not grey.voxel_size:
            raise UserError(
                f"{image} states no voxel size, so {volume.reference} ({show(volume.voxel_size)} "
                "nm) cannot be placed on it. Give --voxel-size."
            )
    try:
        socket.create_server((_LOOPBACK, port)).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot serve on port {port}: {error}. Choose another --port.") from None
    neuroglancer.set_server_bind_address(_LOOPBACK, port)
    with ExitStack() as servers:
        viewer = neuroglancer.Viewer()
        servers.callback(neuroglancer.stop)
        size = grey.voxel_size or (1, 1, 1)
        with viewer.txn() as state:
            state.dimensions = neuroglancer.CoordinateSpace(
                names=list("xyz"), units="nm", scales=size[::-1]
            )
            last = [grey, *layers.values()][-1]  # a segmentation may cover only a part
            corner = np.divide(last.offset_nm or grey.offset_nm or 0, size)
            extent = np.multiply(last.shape, last.voxel_size or size) / size
            state.position = (corner + extent / 2)[::-1]
            state.layers["image"] = neuroglancer.ImageLayer(
                source=_source(grey, grey, False, servers), shader_controls=_contrast(grey)
            )
            for name, volume in layers.items():
                source = _source(volume, grey, True, servers)
                state.layers[name] = neuroglancer.SegmentationLayer(source=source)
                state.layers[name].visible = name != "truth" or len(layers) == 1
        yield str(viewer)


def _contrast(image: Volume) -> dict[str, Any]:
    if image.dtype == "u1":
        return {}
    sample = _Voxels(image, False)[sample_of(image.shape)]
    return {"normalized": {"range": [float(sample.min()), float(sample.max())]}}


def _source(volume: Volume, image: Volume, is_labels: bool, servers: ExitStack) -> Any:
    import neuroglancer
    from neuroglancer.static_file_server import StaticFileServer

    path = split_reference(volume.reference)[0]
    if str(path) == volume.reference.rstrip("/") and volume.levels and volume.voxel_size:
        # Neuroglancer reads a pyramid itself, with its scales and meshes.
        kind = "precomputed" if (path / "info").exists() else "zarr"
        if not (path / "attributes.json").exists():
            address = servers.enter_context(StaticFileServer(str(path), _LOOPBACK))
            log.info(f"Serving {path} on {address.split('/')[2]}.")
            return f"{kind}://{address}"
    size = volume.voxel_size or image.voxel_size or (1, 1, 1)
    corner = np.divide(volume.offset_nm or image.offset_nm or 0, size).round()
    if volume.offset_nm is None:
        corner += volume.attributes.get("image_origin", 0)
    voxels, has_meshes = _Voxels(volume, is_labels), is_labels and volume.box.voxels <= _MOST_MESHED
    local = neuroglancer.LocalVolume(
        voxels[volume.box.slices] if has_meshes else voxels,
        neuroglancer.CoordinateSpace(names=list("zyx"), units="nm", scales=size),
        "segmentation" if is_labels else "image",
        corner,
    )
    return neuroglancer.LayerDataSource(local, subsources={"mesh": has_meshes})
