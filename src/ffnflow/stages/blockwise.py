"""What the three steps of a blockwise segmentation share: its blocks, and where their work lies."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ffnflow import layout
from ffnflow.artifacts import groups
from ffnflow.artifacts.atomic import write_text
from ffnflow.artifacts.documents import Arrays, read_archive, write_archive
from ffnflow.artifacts.models import (
    SegmentingCard,
    check_trusted,
    read_card,
    read_weights,
    weights_digest,
)
from ffnflow.artifacts.segmentations import SEGMENTATION
from ffnflow.artifacts.unfinished import Unfinished
from ffnflow.errors import UserError
from ffnflow.geometry import Box, Tiles, negate, vec3
from ffnflow.settings.jobs import BlockJob
from ffnflow.settings.segmentation import BlockSettings
from ffnflow.settings.volumes import VolumeSource
from ffnflow.stages.runner import Machine
from ffnflow.stages.sharing import Share
from ffnflow.volumes.labelled import LabelledVolume
from ffnflow.volumes.references import location, version_of

log = logging.getLogger(__name__)

_REVISION = 1  # raise it when the same settings give other pieces, or stored ones stay in use


class Blockwise:
    """Boxes are in the image's voxels."""

    def __init__(
        self,
        card: SegmentingCard,
        weights: Arrays,
        source: VolumeSource,
        output: Path,
        settings: BlockSettings,
    ) -> None:
        if groups.is_hdf5(output):
            raise UserError(
                f"Blocks are written side by side, which HDF5 does not allow. Name the output "
                f"{output.with_suffix('.zarr').name}."
            )
        SEGMENTATION.check_output(output, *map(location, source.references.values()))
        self.card, self.weights, self.volume = card, weights, LabelledVolume(source)
        self.voxel_size = self.volume.voxel_size or card.voxel_size or (1, 1, 1)
        self.box, self.batch_size = self.volume.image_box, settings.batch_size
        size, self.overlap = settings.sizes(card.model, self.voxel_size)
        self.blocks = Tiles(self.box, vec3(map(min, size, self.box.shape)))
        identity = [
            _REVISION,
            card.changed({"step": True, "segmentation": {"threshold", "tile"}}),
            weights_digest(weights),
            source.changed(
                {"name": True, "image": True, "exclude": {"path"}, "membrane": {"path"}}
            ),
            [*map(version_of, source.references.values()), self.blocks.size, self.overlap],
        ]
        self.store = Unfinished(output, SEGMENTATION, groups.digest(identity))
        self.store.warn_of_other_work()
        if self.volume.image_volume.is_slow and max(self.blocks.counts[1:]) > 2:
            log.warning(
                f"Warning: each block reads whole sections of {source.image}. The workflow copies "
                "such an image to Zarr first, and so can `ffnflow export`."
            )

    def core(self, index: int) -> Box:
        return self.blocks[index] & self.box

    def with_overlap(self, index: int) -> Box:
        """A thin last block reaches further back, so that a FOV still fits in it."""
        grown = self.core(index).grow(self.overlap) & self.box
        latest = (stop - 2 * n - 1 for stop, n in zip(grown.stop, self.overlap, strict=True))
        return Box(vec3(map(min, grown.start, latest)), grown.stop) & self.box

    def local(self, box: Box) -> tuple[slice, ...]:
        """In the output's arrays."""
        return box.shift(negate(self.box.start)).slices

    def array(self, folder: Path, dtype: str, *channels: int, **attributes: Any) -> Any:
        """Created if need be. Each block is a file, so no two writers meet."""
        place = groups.placement(self.volume.image_volume, self.box, self.volume.voxel_size)
        shape, shard = (*self.box.shape, *channels), (*self.blocks.size, *channels)
        return groups.create_sharded_array(folder, shape, dtype, shard, place | attributes)

    def write_piece(self, index: int, piece: Arrays, tally: Mapping[str, float]) -> None:
        write_archive(self._piece(index), "block", tally, piece, compress=True)

    def read_piece(self, index: int, prefix: str) -> tuple[dict[str, float], Arrays]:
        return read_archive(self._piece(index), "block", prefix)

    def require(self, step: str) -> None:
        if missing := len(self.store.journal(step).waiting(len(self.blocks))):
            raise UserError(
                f"{missing:,} blocks of {self.store.output} have not been through the {step}, or "
                "the image or model has changed since. Use `--forcerun segment_blocks`."
            )

    def _piece(self, index: int) -> Path:
        return self.store.folder / "pieces" / str(index // 1000) / f"{index}.npz"


Step = Callable[[Blockwise, Machine, Share], float]  # returns the seconds spent on blocks


def run_step(step: Step, job: BlockJob, machine: Machine) -> None:
    card = read_card(job.model)
    assert card.task != "mask"
    check_trusted(job.model, card, job.network, "model.network")
    output = layout.segmentation(job.segmentation)
    work = Blockwise(card, read_weights(job.model), job.volume, output, job.settings)
    step(work, machine, job.share)
    machine.comm.ask_chief(write_text, job.marker, "")
