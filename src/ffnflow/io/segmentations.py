"""A segmentation: its `labels`, and the fragments and scored graph that they were cut from."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ffnflow.io import groups
from ffnflow.io.atomic import atomic_folder, atomic_path

_CHUNK = 64


@dataclass(frozen=True)
class FragmentGraph:
    fragments: np.ndarray  # uint32 z,y,x; 0 is excluded or unsegmented
    edges: np.ndarray  # (n, 2) neighbouring fragments
    edge_sums: np.ndarray  # of the affinities across each contact, or an FFN's one score
    edge_counts: np.ndarray
    merges: np.ndarray  # (m, 2), in the order of their making: a fragment of each side
    merge_scores: np.ndarray
    # Where each fragment was started, if they come straight from flood filling.
    seeds: np.ndarray = field(default_factory=lambda: np.empty((0, 3), int))
    tally: Mapping[str, float] = field(default_factory=dict)  # of the work, and of what was dropped


_GRAPH = tuple(one.name for one in fields(FragmentGraph) if one.name != "tally")
SEGMENTATION = groups.Format("segmentation", ("labels", *_GRAPH))

_FILTERS = {
    "seeds_excluded": "were excluded",
    "seeds_taken": "lay in or beside a segment",
    "seeds_lost": "fell below move_threshold",
    "seeds_too_small": "grew less than min_segment_size",
}


def describe_filters(tally: Mapping[str, float]) -> str:
    """What flood filling dropped."""
    fates = ", ".join(f"{tally.get(key, 0):,} {fate}" for key, fate in _FILTERS.items())
    text = f"Of {tally.get('seeds', 0):,} seeds, {fates}."
    if "pieces_too_small" in tally:
        text += f" Consensus dropped {tally['pieces_too_small']:,} small pieces."
    return text


def read_graph(path: Path) -> FragmentGraph:
    if groups.is_hdf5(path):
        with h5py.File(path, "r") as file:
            arrays, tally = {name: file[name][:] for name in _GRAPH}, file.attrs["tally"]
    else:
        arrays = {name: groups.open_zarr_array(path / name).read().result() for name in _GRAPH}
        tally = groups.zarr_attributes(path)["tally"]
    return FragmentGraph(**arrays, tally=json.loads(tally))


def write_segmentation(
    path: Path,
    graph: FragmentGraph,
    lookup: np.ndarray,
    made_from: str,
    attributes: Mapping[str, Any],
) -> None:
    """`made_from` identifies the graph. `attributes` go on the two volumes."""
    arrays = {"labels": lookup.astype(np.uint64)[graph.fragments]}
    arrays |= {name: getattr(graph, name) for name in _GRAPH}
    stamp = SEGMENTATION.stamp(made_from) | {"tally": json.dumps(graph.tally)}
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
