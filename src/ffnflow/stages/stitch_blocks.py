"""Joins the blocks' graphs, and writes the volumes by their global ids. It needs no network."""

import json
import logging
import operator
import time
import uuid

import numpy as np

from ffnflow.artifacts import groups
from ffnflow.artifacts.documents import Arrays
from ffnflow.artifacts.journal import Journal
from ffnflow.artifacts.segmentations import (
    SEGMENTATION,
    Edges,
    FragmentGraph,
    describe_flooding,
    read_merges,
)
from ffnflow.metrics.counts import Counts
from ffnflow.segmentation.agglomeration import merge_by_mean, merge_by_score, segments_of
from ffnflow.segmentation.stitching import join, numbered
from ffnflow.settings.jobs import StitchJob
from ffnflow.stages.blockwise import Blockwise, run_step
from ffnflow.stages.runner import Machine
from ffnflow.stages.sharing import Share, work_through

log = logging.getLogger(__name__)


def stitch_blocks(job: StitchJob, machine: Machine) -> None:
    run_step(stitch, job, machine)


def stitch(work: Blockwise, machine: Machine, share: Share) -> float:
    comm, store, seconds = machine.comm, work.store, 0.0
    threshold = work.card.segmentation.threshold_or_usual
    if not comm.ask_chief(lambda: store.is_whole):
        comm.ask_chief(work.require, "network" if work.card.task == "ffn" else "watershed")
        if len(comm.ask_chief(store.journal("graph").waiting, 1)):
            seconds += _join_graphs(work, machine)
        seconds += _write_fragments(work, machine)
    segments, fragments = comm.ask_chief(_write_lookup, work, threshold)
    if comm.ask_chief(_threshold_of_labels, work) != threshold:
        seconds += _write_labels(work, machine, threshold)
    comm.ask_chief(store.finish)
    if not segments:
        log.warning("Warning: the segmentation is empty.")
    log.info(
        f"Wrote {store.output}: {segments:,} segments of {fragments:,} fragments in "
        f"{len(work.blocks):,} blocks, at the threshold {threshold:g}."
    )
    return seconds


def _join_graphs(work: Blockwise, machine: Machine) -> float:
    tally, started = Counts(), time.monotonic()

    def read(index: int, prefix: str) -> Arrays:
        nonlocal tally
        counts, arrays = work.read_piece(index, prefix)
        tally += counts if prefix == "graph" else {}
        return arrays

    before, edges = join(work.blocks, read, machine.comm)
    tally = machine.comm.combine(tally, operator.add)
    machine.comm.ask_chief(_write_graph, work, before, edges, tally)
    return time.monotonic() - started


def _write_graph(work: Blockwise, before: np.ndarray, edges: Edges, tally: Counts) -> None:
    merge = merge_by_score if work.card.task == "ffn" else merge_by_mean
    tables = FragmentGraph(np.empty(0), *edges, *merge(edges)).tables | {"block_starts": before}
    for name, table in tables.items():
        groups.write_zarr_table(work.store.home / name, table)
    facts = {"tally": json.dumps(tally), "fragment_count": int(before[-1])}
    groups.mark_zarr_group(work.store.home, SEGMENTATION.stamp(work.store.made_from) | facts)
    work.store.journal("graph").note(0, 0)
    if work.card.task == "ffn":
        log.info(describe_flooding(tally))


def _write_fragments(work: Blockwise, machine: Machine) -> float:
    home = work.store.home
    before = groups.open_zarr_array(home / "block_starts").read().result()
    stored = work.array(home / "fragments", "uint64")

    def write(index: int) -> None:
        fragments = numbered(work.read_piece(index, "fragments")[1]["fragments"], before[index])
        groups.write_zarr(stored[work.local(work.core(index))], fragments, work.store.output)

    journal = work.store.journal("fragments")
    return work_through(write, len(work.blocks), "blocks of fragments", journal, machine)


def _write_lookup(work: Blockwise, threshold: float) -> tuple[int, int]:
    """Returns the numbers of segments and of fragments."""
    home, new = work.store.home, work.store.folder / "lookup"
    lookup = segments_of(*read_merges(home), threshold).astype(np.uint64)
    groups.write_zarr_table(new, lookup, rows=1 << 16)  # each block reads a few
    groups.mark_zarr_group(home / "lookup", {})
    work.store.replace(home / "lookup" / f"{threshold:g}", new)
    return int(lookup.max()), len(lookup) - 1


def _threshold_of_labels(work: Blockwise) -> float | None:
    labels = work.store.home / "labels"
    return groups.zarr_attributes(labels)["threshold"] if labels.exists() else None


def _write_labels(work: Blockwise, machine: Machine, threshold: float) -> float:
    # The journal lies with the array, so that neither outlasts the other.
    store, new = work.store, work.store.folder / f"labels-{threshold!r}"
    fragments = groups.open_zarr_array(store.home / "fragments")
    lookup = groups.open_zarr_array(store.home / "lookup" / f"{threshold:g}")
    before = groups.open_zarr_array(store.home / "block_starts").read().result()
    stored = work.array(new / "array", "uint64", threshold=threshold)

    def write(index: int) -> None:
        at, (first, last) = work.local(work.core(index)), before[index : index + 2]
        table = lookup[int(first) : int(last) + 1].read().result()  # this block's part of it
        table[0] = 0
        labels = table[np.maximum(fragments[at].read().result(), first) - first]
        groups.write_zarr(stored[at], labels, store.output)

    def publish() -> None:
        whole = new.rename(store.folder / f"whole-{uuid.uuid4().hex}")
        store.replace(store.home / "labels", whole / "array")

    seconds = work_through(write, len(work.blocks), "blocks of labels", Journal(new), machine)
    machine.comm.ask_chief(publish)
    return seconds
