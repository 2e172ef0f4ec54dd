"""`ffnflow segment`: one image, with an FFN or an affinity model."""

import logging
import os
from pathlib import Path
from typing import Any

from ffnflow.artifacts.documents import Arrays
from ffnflow.artifacts.models import SegmentingCard, check_trusted, read_card, read_weights
from ffnflow.artifacts.segmentations import SEGMENTATION, describe_flooding
from ffnflow.artifacts.statistics import of_image
from ffnflow.errors import UserError
from ffnflow.geometry import Box, show
from ffnflow.runtime.devices import claim_device
from ffnflow.runtime.team import form_team
from ffnflow.segmentation.agglomeration import lookup_table
from ffnflow.settings.base import explained
from ffnflow.settings.ffn import flood_problems
from ffnflow.settings.segmentation import BlockSettings
from ffnflow.settings.training import BackendSettings
from ffnflow.settings.volumes import VolumeSource
from ffnflow.stages import pilot
from ffnflow.stages.affinity_segmenter import AffinitySegmenter
from ffnflow.stages.blockwise import Blockwise
from ffnflow.stages.flood_segmenter import FloodSegmenter
from ffnflow.stages.image import as_learnt
from ffnflow.stages.runner import Machine
from ffnflow.stages.segmenter import Segmenter, Subject
from ffnflow.stages.sharing import sole_writer
from ffnflow.volumes.labelled import LabelledVolume
from ffnflow.volumes.references import location

log = logging.getLogger(__name__)


def create_segmenter(
    card: SegmentingCard, subject: Subject, arrays: Arrays, cache: Path | None = None
) -> Segmenter:
    if card.task == "ffn":
        return FloodSegmenter(card, subject, arrays, cache)
    return AffinitySegmenter(card, subject, arrays, cache)


def segment(
    model: Path,
    source: VolumeSource,
    output: Path,
    changes: dict[str, Any],
    trusted_network: str | None,
    machine: Machine,
) -> None:
    """`changes` override the model's own `segmentation`."""
    card, source = _prepared(model, source, changes, trusted_network)
    SEGMENTATION.check_output(output, *map(location, source.references.values()))
    _check_memory(card, LabelledVolume(source).image_box, "Segment it in blocks, with --block 256.")
    claim_device(form_team(machine.comm, 0), BackendSettings(), machine.threads, machine.needs_gpu)
    volume = (
        of_image(LabelledVolume(source)).seen_by(card.normalisation, card.model.membrane).open()
    )
    segmenter = create_segmenter(card, Subject(volume, card), read_weights(model))
    graph, threshold = segmenter.graph(output), card.segmentation.threshold_or_usual
    segmenter.write(output, graph, threshold)
    segments, fragments = lookup_table(graph, threshold).max(), graph.fragments.max()
    if card.task == "ffn":
        log.info(describe_flooding(graph.tally))
    if not segments:
        log.warning("Warning: the segmentation is empty.")
    merged = f" of {fragments:,} fragments, at the threshold {threshold:g}"
    log.info(
        f"Wrote {output}: {segments:,} segments{merged * card.segmentation.merges}. "
        f"{(graph.fragments == 0).mean():.1%} of the voxels have none."
    )


def segment_in_blocks(
    model: Path,
    source: VolumeSource,
    output: Path,
    changes: dict[str, Any],
    trusted_network: str | None,
    machine: Machine,
    settings: BlockSettings,
    is_pilot: bool = False,
) -> None:
    card, source = _prepared(model, source, changes, trusted_network)
    work = Blockwise(card, read_weights(model), source, output, settings)
    block = Box.of_shape(work.blocks.size).grow(work.overlap)
    _check_memory(card, block, "Choose a smaller --block.")
    claim_device(form_team(machine.comm, 0), BackendSettings(), machine.threads, machine.needs_gpu)
    if is_pilot:
        print(pilot.describe(work, pilot.estimate(work, machine)))
        return
    with sole_writer(output, machine.comm):
        pilot.run_all_steps(work, machine)


def _prepared(
    model: Path, source: VolumeSource, changes: dict[str, Any], trusted_network: str | None
) -> tuple[SegmentingCard, VolumeSource]:
    card = _changed_card(model, changes)
    check_trusted(model, card, trusted_network, "--network")
    if card.model.membrane and not source.membrane:
        raise UserError(f"{model} reads a membrane map beside the image. Give it as --membrane.")
    return card, as_learnt(source, card)


def _changed_card(model: Path, changes: dict[str, Any]) -> SegmentingCard:
    card = read_card(model)
    if card.task == "mask":
        raise UserError(f"{model} is a mask model, which `ffnflow predict` applies.")
    kind = type(card.segmentation)
    for key in changes.keys() - kind.model_fields.keys():
        raise UserError(f"--{key.replace('_', '-')} is not for {card.task} models like {model}.")
    with explained("segment"):
        settings = kind(**card.segmentation.model_dump() | changes)
    card = card.model_copy(update={"segmentation": settings})
    problems = (
        flood_problems(card.segmentation, card.thresholds, card.model)
        if card.task == "ffn"
        else card.model.problems_with(card.segmentation)
    )
    if problem := next(problems, None):
        raise UserError(problem)
    if "threshold" in changes and not settings.merges:
        raise UserError("An FFN's --threshold decides what merges, so it needs --agglomerate.")
    return card


def _check_memory(card: SegmentingCard, box: Box, cure: str) -> None:
    needed = (
        card.model.bytes_to_flood(box)
        if card.task == "ffn"
        else box.voxels * card.model.bytes_to_segment(card.segmentation)
    )
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise UserError(
            f"Segmenting {show(box.shape)} voxels takes about {needed / 1e9:,.0f} GB, and "
            f"this machine has {memory / 1e9:,.0f}. {cure}"
        )
