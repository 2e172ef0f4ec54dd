"""A prediction: a group with `classes`, and perhaps `probabilities`.

It grows in a hidden folder, in which each tile is a chunk, so ranks never write to the same file.
Each rank notes its finished tiles in a journal. Only a whole prediction gets the real name.
"""

import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ffnflow import layout
from ffnflow.geometry import Box, Vec3
from ffnflow.io import groups
from ffnflow.io.atomic import atomic_folder, atomic_path, remove_partial_files, write_text
from ffnflow.settings.base import canonical_json

log = logging.getLogger(__name__)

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
        self._path, self._folder = path, layout.unfinished(path)
        self._shapes: dict[str, tuple[int, ...]] = {CLASSES: shape}
        if channels:
            self._shapes[PROBABILITIES] = (*shape, channels)
        self._tile, self._attributes = tile, dict(attributes)
        facts = {**identity, "tile": tile, "arrays": [self._shapes, attributes]}
        self._identity = json.loads(canonical_json(facts))
        self._arrays: dict[str, Any] = {}

    def is_finished(self) -> bool:
        return PREDICTION.made_from(self._path) == groups.digest(self._identity)

    def start(self) -> None:
        """On one rank. What an earlier job of the same identity has finished is kept."""
        record = self._folder / "job.json"
        earlier = json.loads(record.read_bytes()) if record.exists() else {}
        if earlier != self._identity:
            if changed := [key for key in earlier if earlier[key] != self._identity.get(key)]:
                log.warning(
                    f"Starting afresh. The unfinished job differs in: {', '.join(changed)}."
                )
            shutil.rmtree(self._folder, ignore_errors=True)
            for name, shape in self._shapes.items():
                dtype = "uint8" if name == CLASSES else "float32"
                chunks = (*self._tile, 1)[: len(shape)]
                groups.create_zarr_array(
                    self._folder / name, shape, dtype, chunks, self._attributes
                )
            write_text(record, canonical_json(self._identity))

    def open(self) -> None:
        self._arrays = {name: groups.open_zarr_array(self._folder / name) for name in self._shapes}

    def write(self, box: Box, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in self._arrays.items():
            groups.write_zarr(array[box.slices], arrays[name], self._folder)

    def finish(self) -> None:
        """On one rank, once every tile is written."""
        stamp = PREDICTION.stamp(groups.digest(self._identity))
        if groups.is_hdf5(self._path):
            self._copy_to_hdf5(stamp)
        else:
            with atomic_folder(self._path.resolve()) as folder:
                groups.mark_zarr_group(folder, stamp)
                (self._folder / "job.json").unlink()  # the journals must not outlive the arrays
                for name in self._arrays:
                    shutil.move(self._folder / name, folder)
        shutil.rmtree(self._folder)

    def _copy_to_hdf5(self, stamp: Mapping[str, Any]) -> None:
        remove_partial_files(self._path.parent, self._path.name)
        with atomic_path(self._path) as partial, h5py.File(partial, "w") as file:
            file.attrs.update(stamp)
            for name, array in self._arrays.items():
                chunks = (*map(min, self._tile, array.shape), 1)[: array.ndim]
                dataset = file.create_dataset(
                    name, array.shape, array.dtype.numpy_dtype, chunks=chunks, compression=1
                )
                dataset.attrs.update(self._attributes)
                for box in Box.of_shape(array.shape[:3]).blocks(self._tile):
                    dataset[box.slices] = array[box.slices].read().result()
