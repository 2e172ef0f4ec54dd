"""`open_volume`: the one way to read voxels, lazily and by box."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ffnflow.errors import UserError, raise_if_passing, suggest
from ffnflow.geometry import Box, Vec3, VoxelSize, negate, vec3

DEFAULT_CACHE_BYTES = 16 << 20
MAIN_ARRAY = "main_array"  # an attribute of our own outputs: what their bare path stands for
_CHANNEL = re.compile(r"\[(\d+)\]$")

Reader = Callable[[Box], np.ndarray]
_Read = Callable[[tuple[slice, ...]], np.ndarray]
_Opened = tuple[tuple[int, ...], np.dtype, Mapping[str, Any], _Read]


@dataclass(frozen=True)
class Volume:
    reference: str
    shape: Vec3
    dtype: np.dtype
    attributes: Mapping[str, Any]
    _read: _Read

    @property
    def box(self) -> Box:
        return Box.of_shape(self.shape)

    @property
    def voxel_size(self) -> VoxelSize | None:
        size = self._triple("resolution") or self._triple("voxel_size")
        if size and min(size) <= 0:
            raise UserError(f"{self.reference} states the voxel size {size}; it must be positive.")
        return size

    @property
    def offset_nm(self) -> VoxelSize | None:
        return self._triple("offset")

    def bounding_boxes(self) -> list[Box]:
        """The labelled regions that the original tools note in attributes, or else everything."""
        stated_xyz = [
            row
            for key, rows in self.attributes.items()
            if key.startswith("bounding_boxes")
            for row in np.reshape(rows, (-1, 2, 3))
        ]
        boxes = [Box.of_shape(size[::-1]).shift(vec3(start[::-1])) for start, size in stated_xyz]
        return boxes or [self.box]

    def read(self, box: Box) -> np.ndarray:
        assert self.box.covers(box), f"{box} is outside {self.reference}"
        try:
            return self._read(box.slices).astype(self.dtype, copy=False)
        except (OSError, ValueError) as error:
            raise_if_passing(error)
            raise UserError(f"Cannot read {box} of {self.reference}: {error}") from None

    def blank(self) -> "Volume":
        """Of this shape, and 0 everywhere."""
        zeros = np.broadcast_to(np.uint8(0), self.shape)
        return Volume(self.reference, self.shape, zeros.dtype, {}, lambda at: zeros[at].copy())

    def in_frame_of(self, image: "Volume") -> tuple["Volume", Box]:
        """A prediction for a box of `image` takes the image's shape, and reads 0 outside the box.

        Returns it with that box. Any other volume stays as it is.
        """
        if not np.array_equal(self.attributes.get("image_shape", ()), image.shape):
            return self, image.box
        origin = vec3(self.attributes["image_origin"])

        def read(at: tuple[slice, ...]) -> np.ndarray:
            box = Box(vec3(axis.start for axis in at), vec3(axis.stop for axis in at))
            return read_padded(self, box.shift(negate(origin)), self.box)

        return replace(self, shape=image.shape, _read=read), self.box.shift(origin)

    def _triple(self, key: str) -> VoxelSize | None:
        if key not in self.attributes:
            return None
        try:
            values = list(map(float, np.ravel(self.attributes[key])))
            if len(values) == 2 and self.shape[0] == 1:  # a 2-D image
                values.insert(0, 0.0 if key == "offset" else values[0])
            z, y, x = values
        except (TypeError, ValueError):
            raise UserError(
                f"{self.reference} has the attribute {key} = {self.attributes[key]!r}; "
                "it should be three numbers, z,y,x in nm."
            ) from None
        return z, y, x


def read_padded(volume: Volume, box: Box, bounds: Box) -> np.ndarray:
    """Voxels outside `bounds` read as 0."""
    inside = box & bounds
    if inside == box:
        return volume.read(box)
    array = np.zeros(box.shape, volume.dtype)
    if inside.voxels:
        array[inside.slices_in(box)] = volume.read(inside)
    return array


def read_mirrored(read: Reader, bounds: Box, box: Box) -> np.ndarray:
    """Read `box` from a volume that is continued beyond `bounds` by its mirror images."""
    if bounds.covers(box):
        return read(box)
    indices = []
    for start, stop, first, size in zip(
        box.start, box.stop, bounds.start, bounds.shape, strict=True
    ):
        phase = (np.arange(start, stop) - first) % (2 * size)
        indices.append(first + np.minimum(phase, 2 * size - 1 - phase))
    needed = Box(vec3(i.min() for i in indices), vec3(i.max() + 1 for i in indices))
    return read(needed)[np.ix_(*(i - i.min() for i in indices))]


def split_reference(reference: str) -> tuple[Path, str | None]:
    """Split `path:dataset`. Either part may hold colons, so the longest existing path wins."""
    text = os.path.expanduser(_CHANNEL.sub("", reference))
    cuts = [len(text), *(i for i in reversed(range(len(text))) if text[i] == ":")]
    fallback = cuts[1] if len(cuts) > 1 else len(text)
    cut = next((i for i in cuts if os.path.exists(text[:i])), fallback)
    return Path(text[:cut]), text[cut + 1 :].strip("/") or None


def open_volume(reference: str, cache_bytes: int = DEFAULT_CACHE_BYTES) -> Volume:
    """Read the header of an HDF5 or Zarr array. Up to `cache_bytes` of chunks stay in memory."""
    path, dataset = split_reference(reference)
    if not path.exists():
        raise UserError(f"{path} does not exist (looked for {path.absolute()}).")
    opener = _open_zarr if path.is_dir() else _open_hdf5
    shape, dtype, attributes, read = opener(path, dataset, cache_bytes)
    if match := _CHANNEL.search(reference):
        if len(shape) != 4 or int(match[1]) >= shape[3]:
            raise UserError(f"{reference}: an array of shape {shape} has no such z,y,x channel.")
        shape, read = shape[:3], _of_channel(read, int(match[1]))
    elif len(shape) == 2:
        shape, read = (1, *shape), _of_one_section(read)
    if len(shape) != 3 or 0 in shape:
        raise UserError(
            f"{reference} has the shape {shape}, but a volume is z,y,x. If the last axis holds "
            f"channels, choose one, as in {reference}[0]"
        )
    if dtype.kind not in "biuf":
        raise UserError(f"{reference} holds {dtype}; a volume holds integers or floats.")
    native = np.dtype("u1") if dtype.kind == "b" else dtype.newbyteorder("=")
    return Volume(reference, vec3(shape), native, attributes, read)


def _of_channel(read: _Read, channel: int) -> _Read:
    return lambda at: read((*at, slice(channel, channel + 1)))[..., 0]


def _of_one_section(read: _Read) -> _Read:
    return lambda at: read(at[1:])[None]


def _choose(path: Path, dataset: str | None, names: list[str]) -> str:
    """Called when the reference does not name one of the file's arrays."""
    if dataset is not None:
        raise UserError(f"{path} has no dataset {dataset!r}. {suggest(dataset, names)}")
    if not names:
        raise UserError(f"{path} holds no HDF5 dataset or Zarr array.")
    if len(names) > 1:
        raise UserError(
            f"{path} holds several datasets ({', '.join(names)}). Name one, as in {path}:{names[0]}"
        )
    return names[0]


def _open_hdf5(path: Path, dataset: str | None, cache_bytes: int) -> _Opened:
    try:
        file = h5py.File(path, "r", rdcc_nbytes=cache_bytes, rdcc_nslots=10007, rdcc_w0=0)
    except OSError as error:
        raise_if_passing(error)
        raise UserError(
            f"{path} is neither a readable HDF5 file nor a Zarr folder: {error}"
        ) from None
    dataset = dataset or file.attrs.get(MAIN_ARRAY)
    if dataset is None or not isinstance(file.get(dataset), h5py.Dataset):
        names: list[str] = []
        file.visit(names.append)
        dataset = _choose(path, dataset, [n for n in names if isinstance(file[n], h5py.Dataset)])
    array = file[dataset]
    shared = {key: file.attrs[key] for key in ("resolution", "voxel_size") if key in file.attrs}
    return array.shape or (), array.dtype, shared | dict(array.attrs), array.__getitem__


def _zarr_header(folder: Path) -> tuple[str, dict[str, Any]] | None:
    """TensorStore's driver and the attributes, if the folder is an array."""
    if (folder / ".zarray").exists():
        attributes = folder / ".zattrs"
        return "zarr", json.loads(attributes.read_bytes()) if attributes.exists() else {}
    if (folder / "zarr.json").exists():
        header = json.loads((folder / "zarr.json").read_bytes())
        if header.get("node_type") == "array":
            return "zarr3", header.get("attributes", {})
    return None


def _zarr_arrays(folder: Path) -> list[Path]:
    if _zarr_header(folder):
        return [folder]
    if not any((folder / name).exists() for name in (".zgroup", "zarr.json")):
        return []
    return [array for child in sorted(folder.iterdir()) for array in _zarr_arrays(child)]


def _open_zarr(path: Path, dataset: str | None, cache_bytes: int) -> _Opened:
    import tensorstore

    try:
        if dataset is None and (path / "zarr.json").exists():
            stamp = json.loads((path / "zarr.json").read_bytes()).get("attributes", {})
            dataset = stamp.get(MAIN_ARRAY)
        folder = path / (dataset or "")
        if not _zarr_header(folder):
            names = [str(array.relative_to(path)) for array in _zarr_arrays(path)]
            folder = path / _choose(path, dataset, names)
        header = _zarr_header(folder)
        assert header
        driver, attributes = header
        spec = {
            "driver": driver,
            "kvstore": {"driver": "file", "path": f"{folder.resolve()}/"},
            "context": {"cache_pool": {"total_bytes_limit": cache_bytes}},
            "recheck_cached_data": "open",
        }
        array = tensorstore.open(spec, read=True).result()
    except ValueError as error:
        raise UserError(f"Cannot open {path} as Zarr: {str(error).split(' [')[0]}") from None
    return array.shape, array.dtype.numpy_dtype, attributes, lambda at: array[at].read().result()
