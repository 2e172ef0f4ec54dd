"""Segments a volume with an affinity model. The volume is held in memory."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from ffnflow.errors import UserError
from ffnflow.geometry import Box, has_thick_sections, show
from ffnflow.io import groups
from ffnflow.io.documents import Arrays
from ffnflow.io.models import AffinityCard, check_trusted, read_card, read_weights, weights_digest
from ffnflow.io.segmentations import SEGMENTATION, FragmentGraph, read_graph, write_segmentation
from ffnflow.io.volumes import split_reference
from ffnflow.segmentation.agglomeration import agglomerate, lookup_table
from ffnflow.segmentation.fragments import find_fragments, mutex_segments
from ffnflow.settings.base import explained
from ffnflow.settings.stages import AgglomerationSettings
from ffnflow.settings.training import BackendSettings
from ffnflow.settings.volumes import VolumeSource
from ffnflow.stages.predictor import Image, Predictor, with_progress
from ffnflow.stages.runner import Machine
from ffnflow.training.devices import claim_device
from ffnflow.training.team import form_team

log = logging.getLogger(__name__)

_REVISION = 1  # raise it when the same settings give other fragments, or stored graphs stay in use


class Segmenter:
    """For one model and one `region` of an image, of which some voxels may be `excluded`."""

    def __init__(
        self,
        card: AffinityCard,
        arrays: Arrays,
        image: Image,
        region: Box,
        excluded: np.ndarray | None = None,
    ) -> None:
        self._card, self._arrays, self._image, self._region = card, arrays, image, region
        self._excluded = excluded
        self.made_from = self._digest()

    def graph(self, stored: Path) -> FragmentGraph:
        """The network runs unless `stored` has the graph of these voxels, weights and rules."""
        if SEGMENTATION.made_from(stored) == self.made_from:
            return read_graph(stored)
        model, settings = self._card.model, self._card.segmentation
        shortest, offsets, seeds = model.shortest, model.offsets, None
        if settings.method == "mutex":
            affinities = self._predict(list(range(len(offsets))))
            nearest, seeds = (
                affinities[..., shortest],
                mutex_segments(affinities, offsets, shortest),
            )
        else:
            nearest = self._predict(shortest)
        size = self._image.voxel_size or self._card.voxel_size or (1, 1, 1)
        per_section = settings.per_section
        if per_section is None:
            per_section = has_thick_sections(size)
        per_section |= not model.spans_sections
        fragments = find_fragments(nearest, size, per_section, settings.seed_radius, seeds)
        if self._excluded is not None:
            fragments[self._excluded] = 0
        return agglomerate(fragments, nearest, [offsets[i] for i in shortest])

    def write(self, path: Path, graph: FragmentGraph, threshold: float) -> None:
        lookup, image = lookup_table(graph, threshold), self._image
        attributes = groups.placement(image.volume, self._region, image.voxel_size)
        attributes["threshold"] = threshold
        write_segmentation(path, graph, lookup, self.made_from, attributes)

    def _predict(self, channels: list[int]) -> np.ndarray:
        card, region = self._card, self._region
        log.info(f"Predicting {show(region.shape)} voxels of {self._image.volume.reference}.")
        predict = Predictor(card, self._arrays, self._image, region, card.segmentation, channels)
        affinities = np.empty((*region.shape, len(channels)), np.float32)
        for index in with_progress(range(len(predict.tiles))):
            tile = predict.tiles[index] & region
            affinities[tile.slices_in(region)] = expit(predict(tile))
        if self._excluded is not None:
            affinities[self._excluded] = 0
        return affinities

    def _digest(self) -> str:
        card, image, content = self._card, self._image, hashlib.sha256()
        window = card.model.window(card.segmentation.tile, card.segmentation.context)
        for box in (window.input_for(self._region) & image.box).blocks((16, 1024, 1024)):
            content.update(image.read(box).tobytes())
        if self._excluded is not None and self._excluded.any():
            content.update(np.packbits(self._excluded).tobytes())
        rules = card.model.changed(), card.segmentation.changed({"threshold"}), image.voxel_size
        place = str(self._region), str(image.box)
        return groups.digest(
            [_REVISION, rules, place, weights_digest(self._arrays), content.hexdigest()]
        )


def segment(
    model: Path,
    source: VolumeSource,
    output: Path,
    changes: dict[str, Any],
    trusted_network: str | None,
    machine: Machine,
) -> None:
    """`changes` override the model's own `segmentation`."""
    card = read_card(model)
    if not isinstance(card, AffinityCard):
        raise UserError(f"{model} is a model of the task {card.task}; segment needs affinities.")
    check_trusted(model, card, trusted_network, "--network")
    with explained("segment"):
        settings = AgglomerationSettings(**card.segmentation.model_dump() | changes)
    if problem := next(card.model.problems_with(settings), None):
        raise UserError(problem)
    SEGMENTATION.check_output(output, split_reference(source.image)[0])
    claim_device(form_team(machine.comm, 0), BackendSettings(), machine.threads, machine.needs_gpu)
    card = card.model_copy(update={"segmentation": settings})
    image = Image(source, card)
    needed = image.box.voxels * card.model.bytes_to_segment(settings)
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise UserError(
            f"Segmenting {show(image.box.shape)} voxels takes about {needed / 1e9:,.0f} GB, and "
            f"this machine has {memory / 1e9:,.0f}. Choose a part with --box."
        )
    segmenter = Segmenter(card, read_weights(model), image, image.box)
    graph = segmenter.graph(output)
    assert settings.threshold is not None, "a saved model has one"
    segmenter.write(output, graph, settings.threshold)
    segments, fragments = lookup_table(graph, settings.threshold).max(), graph.fragments.max()
    log.info(
        f"Wrote {output}: {segments:,} segments of {fragments:,} fragments, at the threshold "
        f"{settings.threshold:g}."
    )
