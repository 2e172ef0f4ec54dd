"""`ffnflow export`: block by block, on any number of ranks, and on from where it was stopped."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ffnflow.artifacts import zarrs
from ffnflow.artifacts.files import content_digest
from ffnflow.artifacts.groups import EXPORT, SEGMENTATION
from ffnflow.artifacts.output import OtherResult, Output
from ffnflow.artifacts.parts import Step, Worker, work_through
from ffnflow.artifacts.provenance import Provenance
from ffnflow.artifacts.segmentations import read_merges
from ffnflow.errors import UserError
from ffnflow.export import meshes, precomputed, pyramids, webknossos
from ffnflow.export.kinds import holds_labels, stored_type
from ffnflow.geometry import Box, Tiles, VoxelSize, negate
from ffnflow.log import log
from ffnflow.runtime.machine import Machine
from ffnflow.segmentation.agglomeration import segments_of
from ffnflow.settings.exports import ExportSettings
from ffnflow.volumes.labelled import check_labels
from ffnflow.volumes.references import Options, location, split_options, split_reference
from ffnflow.volumes.volume import Volume, nearest_voxel, open_volume

_REVISION = 2  # raise it when the same settings give another export
_MOST_MESHED = 1 << 30  # voxels


@dataclass(frozen=True)
class _Source:
    volume: Volume
    dtype: str
    is_labels: bool
    voxel_size: VoxelSize
    offset_nm: VoxelSize
    lookup: np.ndarray | None = None

    @property
    def box(self) -> Box:
        """In voxels from the origin of the space."""
        return self.volume.box.shift(nearest_voxel(self.offset_nm, self.voxel_size))

    def read(self, box: Box) -> np.ndarray:
        voxels = self.volume.read(box)
        return (voxels if self.lookup is None else self.lookup[voxels]).astype(self.dtype)


def export(
    reference: str, path: Path, settings: ExportSettings, machine: Machine, overwrite: bool = False
) -> None:
    source, comm = _open(reference, settings), machine.comm
    provenance = comm.ask_chief(_provenance, reference, source, settings)
    other_result: OtherResult = "overwrite" if overwrite else "refuse"
    output = Output(path, EXPORT, provenance, [location(reference)], other_result)
    with output.writing(comm):
        if not output.is_current:
            if settings.format == "webknossos":
                comm.ask_chief(_write_agglomerates, source, settings, output.draft)
            else:
                _write_pyramid(source, settings, output, machine)
            comm.ask_chief(output.publish)
        comm.ask_chief(output.tidy_up)
    log.info(f"{path} is complete.")


def _provenance(reference: str, source: _Source, settings: ExportSettings) -> Provenance:
    files = open_volume(reference).files
    array = [split_reference(reference)[1], repr(split_options(reference)[1])]
    inputs = {
        "the volume": [*array, *map(content_digest, files)],
        "its place": [source.voxel_size, source.offset_nm],
    }
    return Provenance.of(_REVISION, settings, inputs)


def _open(reference: str, settings: ExportSettings) -> _Source:
    volume, (path, dataset) = open_volume(reference), split_reference(reference)
    is_ours = SEGMENTATION.stamp_of(path) and dataset in (None, "labels", "fragments")
    is_ours = is_ours and split_options(reference)[1] == Options()
    needs_graph = settings.threshold is not None or settings.format == "webknossos"
    if needs_graph and not (is_ours and dataset != "fragments"):
        raise UserError(
            f"{reference} has no graph, which --threshold and webknossos need. Give an output of "
            "`ffnflow segment`, without options in brackets."
        )
    is_labels = settings.kind == "labels" if settings.kind else holds_labels(volume)
    if settings.meshes is not None and not (is_labels and settings.format == "precomputed"):
        raise UserError("--meshes needs labels, and --format precomputed.")
    if settings.meshes is not None and not importlib.util.find_spec("zmesh"):
        raise UserError("--meshes needs zmesh. Install ffnflow's extra `mesh`.")
    if settings.meshes == () and volume.box.voxels > _MOST_MESHED:
        raise UserError(
            "Meshes of all segments would be millions of files. List ids after --meshes."
        )
    if not (size := settings.voxel_size or volume.voxel_size):
        raise UserError(f"{reference} states no voxel size. Give it as --voxel-size Z,Y,X in nm.")
    z, y, x = volume.offset_nm or np.multiply(volume.attributes.get("image_origin", 0), size)
    volume = check_labels(volume) if is_labels else volume.as_image()
    dtype, lookup = stored_type(volume.dtype, is_labels), None
    # Our `labels` keep their own type, because proofreading may have given them any id.
    if is_ours and (dataset == "fragments" or settings.threshold is not None):
        count, merges = read_merges(path)
        dtype = webknossos.id_type(count)
        if settings.threshold is not None:
            volume = open_volume(f"{path}:fragments")
            lookup = segments_of(count, merges, settings.threshold)
    return _Source(volume, dtype, is_labels, size, (z, y, x), lookup)


def _write_agglomerates(source: _Source, settings: ExportSettings, folder: Path) -> None:
    path = split_reference(source.volume.reference)[0]
    if (threshold := settings.threshold) is None:
        threshold = source.volume.attributes["threshold"]
    count, (merges, scores) = read_merges(path)
    lookup, kept = segments_of(count, (merges, scores), threshold), scores > threshold
    # In the layer's own voxels, which start at 0 wherever its OME-Zarr is placed.
    positions = webknossos.fragment_positions(open_volume(f"{path}:fragments"), count)
    tables = webknossos.agglomerate_tables(lookup, (merges[kept], scores[kept]), positions)
    webknossos.write_tables(folder, tables)


def _write_pyramid(
    source: _Source, settings: ExportSettings, output: Output, machine: Machine
) -> None:
    is_ome, folder, comm = settings.format == "ome-zarr", output.draft, machine.comm
    scales = list(pyramids.levels(source.volume.box if is_ome else source.box, source.voxel_size))
    ome_level = partial(pyramids.ome_level, offset_nm=source.offset_nm)
    precomputed_level = partial(precomputed.create_level, labels=source.is_labels)
    create = ome_level if is_ome else precomputed_level

    def create_all() -> list[Any]:
        return [create(folder, number, level, source.dtype) for number, level in enumerate(scales)]

    comm.ask_chief(lambda: len(create_all()))  # they share one header
    arrays = create_all()
    blocks = [Tiles(level.box, (pyramids.SHARD,) * 3) for level in scales]

    def write(number: int, index: int) -> None:
        level = scales[number]
        box = blocks[number][index]
        if number:
            voxels = pyramids.downsampled(arrays[number - 1], level.factors, box, source.is_labels)
        else:
            voxels = source.read(box.shift(negate(level.box.start)))
        if is_ome:
            zarrs.write_zarr(arrays[number][box.slices], voxels, output.path)
        else:
            precomputed.write_shard(folder, number, level, box, voxels, source.is_labels)

    def mesh(index: int) -> None:
        block = blocks[0][index]
        box = Box(block.start, block.grow((1, 1, 1)).stop) & scales[0].box
        labels, ids = arrays[0][box.slices].read().result(), settings.meshes or ()
        meshes.write_meshes(folder, index, labels, box.start, source.voxel_size, ids)

    def share_out(what: str, count: int, do: Callable[[int], None]) -> None:
        step = Step(what, f"blocks of {what}", count, lambda: Worker(do))
        work_through(step, output.journal(what), machine)

    for number, tiles in enumerate(blocks):
        share_out(f"scale {number}", len(tiles), partial(write, number))
    if settings.meshes is not None:
        share_out("meshes", len(blocks[0]), mesh)
        comm.ask_chief(meshes.list_meshes, folder)
        comm.ask_chief(precomputed.announce_meshes, folder, meshes.FOLDER)
    if is_ome:
        comm.ask_chief(pyramids.describe_ome, folder, scales, source.offset_nm, source.is_labels)
