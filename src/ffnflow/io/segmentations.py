"""A segmentation: its `labels`, and the fragments and scored graph that they were cut from."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ffnflow.io import groups
from ffnflow.io.atomic import atomic_folder, atomic_path

_CHUNK = 64


@dataclass(frozen=True)
class FragmentGraph:
    fragments: np.ndarray  # uint32 z,y,x; 0 is excluded
    edges: np.ndarray  # (n, 2) fragments that touch
    edge_sums: np.ndarray  # of the affinities across each contact
    edge_counts: np.ndarray
    merges: np.ndarray  # (m, 2), in the order of their making: a fragment of each side
    merge_scores: np.ndarray  # the mean affinity of each


_GRAPH = tuple(field.name for field in fields(FragmentGraph))
SEGMENTATION = groups.Format("segmentation", ("labels", *_GRAPH))


def read_graph(path: Path) -> FragmentGraph:
    if groups.is_hdf5(path):
        with h5py.File(path, "r") as file:
            return FragmentGraph(*(file[name][:] for name in _GRAPH))
    return FragmentGraph(*(groups.open_zarr_array(path / name).read().result() for name in _GRAPH))


def write_segmentation(
    path: Path,
    graph: FragmentGraph,
    lookup: np.ndarray,
    made_from: str,
    attributes: Mapping[str, Any],
) -> None:
    """`made_from` identifies the graph. `attributes` go on the two volumes."""
    arrays = {"labels": lookup.astype(np.uint64)[graph.fragments], **vars(graph)}
    stamp = SEGMENTATION.stamp(made_from)
    if groups.is_hdf5(path):
        with atomic_path(path) as partial, h5py.File(partial, "w") as file:
            file.attrs.update(stamp)
            for name, array in arrays.items():
                chunks = _chunks(array) if array.ndim == 3 else None
                dataset = file.create_dataset(name, data=array, chunks=chunks, compression=1)
                dataset.attrs.update(attributes if array.ndim == 3 else {})
        return
    with atomic_folder(path.resolve()) as folder:
        groups.mark_zarr_group(folder, stamp)
        for name, array in arrays.items():
            header = array.shape, array.dtype.name, _chunks(array)
            stored = groups.create_zarr_array(
                folder / name, *header, attributes if array.ndim == 3 else {}
            )
            groups.write_zarr(stored, array, path)


def _chunks(array: np.ndarray) -> tuple[int, ...]:
    return tuple(min(n, _CHUNK) if array.ndim == 3 else max(n, 1) for n in array.shape)
