"""A prediction: a group with `classes`, and perhaps `probabilities`.

While it grows, each tile is a chunk of a Zarr array, so ranks never write to the same file.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ffnflow.artifacts import groups
from ffnflow.artifacts.atomic import atomic_path, remove_partial_files
from ffnflow.artifacts.unfinished import Unfinished
from ffnflow.geometry import Box, Vec3

CLASSES, PROBABILITIES = "classes", "probabilities"
PREDICTION = groups.Format("prediction", (CLASSES, PROBABILITIES))


class GrowingPrediction:
    """`channels` is the number of probabilities for each voxel, or 0 for none. `identity` names
    whatever else decides the content."""

    def __init__(
        self,
        path: Path,
        shape: Vec3,
        tile: Vec3,
        channels: int,
        attributes: Mapping[str, Any],
        identity: Mapping[str, Any],
    ) -> None:
        self._shapes: dict[str, tuple[int, ...]] = {CLASSES: shape}
        if channels:
            self._shapes[PROBABILITIES] = (*shape, channels)
        self._tile, self._attributes = tile, dict(attributes)
        facts = {**identity, "tile": tile, "arrays": [self._shapes, attributes]}
        self.store = Unfinished(path, PREDICTION, groups.digest(facts))
        self._arrays: dict[str, Any] = {}

    def start(self) -> None:
        """On one rank. What an earlier job of the same identity has finished is kept."""
        self.store.warn_of_other_work()
        if not self.store.home.exists():  # a kill in `finish` may have left journals of nothing
            shutil.rmtree(self.store.folder, ignore_errors=True)
        for name, shape in self._shapes.items():
            dtype, chunks = "uint8" if name == CLASSES else "float32", (*self._tile, 1)
            folder = self.store.home / name
            groups.create_zarr_array(folder, shape, dtype, chunks[: len(shape)], self._attributes)

    def open(self) -> None:
        home = self.store.home
        self._arrays = {name: groups.open_zarr_array(home / name) for name in self._shapes}

    def write(self, box: Box, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in self._arrays.items():
            groups.write_zarr(array[box.slices], arrays[name], self.store.folder)

    def finish(self) -> None:
        """On one rank, once every tile is written."""
        stamp = PREDICTION.stamp(self.store.made_from)
        if groups.is_hdf5(self.store.output):
            self._copy_to_hdf5(self.store.output, stamp)
        else:
            groups.mark_zarr_group(self.store.home, stamp)
        self.store.finish()

    def _copy_to_hdf5(self, path: Path, stamp: Mapping[str, Any]) -> None:
        remove_partial_files(path.parent, path.name)
        with atomic_path(path) as partial, h5py.File(partial, "w") as file:
            file.attrs.update(stamp)
            for name, array in self._arrays.items():
                chunks = (*map(min, self._tile, array.shape), 1)[: array.ndim]
                dataset = file.create_dataset(
                    name, array.shape, array.dtype.numpy_dtype, chunks=chunks, compression=1
                )
                dataset.attrs.update(self._attributes)
                for box in Box.of_shape(array.shape[:3]).blocks(self._tile):
                    dataset[box.slices] = array[box.slices].read().result()
