"""A segmentation: its `labels`, and the fragments and scored graph that they were cut from."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from ffnflow.artifacts import groups
from ffnflow.artifacts.atomic import atomic_folder, atomic_path
from ffnflow.geometry import Vec3

_CHUNK = 64


Merges = tuple[np.ndarray, np.ndarray]  # as `merges` and `merge_scores` below


class Edges(NamedTuple):
    ends: np.ndarray
    sums: np.ndarray
    counts: np.ndarray
    positions: np.ndarray

    def where(self, chosen: np.ndarray) -> "Edges":
        return Edges(*(column[chosen] for column in self))

    def moved(self, ids_before: int | np.uint64, corner: Vec3) -> "Edges":
        ends = self.ends.astype(np.uint64) + ids_before
        return self._replace(ends=ends, positions=(self.positions + corner).astype(np.int32))

    @staticmethod
    def joined(tables: Iterable["Edges"]) -> "Edges":
        return Edges(*map(np.concatenate, zip(*tables, strict=True)))


@dataclass(frozen=True)
class FragmentGraph:
    fragments: np.ndarray  # uint32 z,y,x; 0 is excluded or unsegmented
    edges: np.ndarray  # (n, 2) neighbouring fragments
    edge_sums: np.ndarray  # of the affinities across each contact, or an FFN's one score
    edge_counts: np.ndarray
    edge_positions: np.ndarray  # (n, 3) voxels at which they meet
    merges: np.ndarray  # (m, 2), in the order of their making: a fragment of each side
    merge_scores: np.ndarray
    # Where each fragment was started, if they come straight from flood filling.
    seeds: np.ndarray = field(default_factory=lambda: np.empty((0, 3), int))
    tally: Mapping[str, float] = field(default_factory=dict)  # of the work, and of what was dropped

    @property
    def edge_table(self) -> Edges:
        return Edges(self.edges, self.edge_sums, self.edge_counts, self.edge_positions)

    @property
    def tables(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in _GRAPH if name != "fragments"}


_GRAPH = tuple(one.name for one in fields(FragmentGraph) if one.name != "tally")
_OF_BLOCKS = ("affinities", "block_starts", "lookup")
SEGMENTATION = groups.Format("segmentation", ("labels", *_GRAPH, *_OF_BLOCKS))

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


def describe_flooding(tally: Mapping[str, float]) -> str:
    return f"{describe_filters(tally)} That took {tally.get('passes', 0):,} passes."


def _read(path: Path, names: Iterable[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    if groups.is_hdf5(path):
        with h5py.File(path, "r") as file:
            return dict(file.attrs), {name: file[name][:] for name in names}
    arrays = {name: groups.open_zarr_array(path / name).read().result() for name in names}
    return groups.zarr_attributes(path), arrays


def read_graph(path: Path) -> FragmentGraph:
    stamp, arrays = _read(path, _GRAPH)
    return FragmentGraph(**arrays, tally=json.loads(stamp["tally"]))


def read_merges(path: Path) -> tuple[int, Merges]:
    """The number of fragments and their merges, without reading a volume."""
    stamp, arrays = _read(path, ("merges", "merge_scores"))
    return int(stamp["fragment_count"]), (arrays["merges"], arrays["merge_scores"])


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
    facts = {"tally": json.dumps(graph.tally), "fragment_count": len(lookup) - 1}
    stamp = SEGMENTATION.stamp(made_from) | facts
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
