"""Segments with an FFN. Filling, consensus and agglomeration are steps that are cached apart."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ffnflow.artifacts.documents import Arrays
from ffnflow.artifacts.models import FfnCard
from ffnflow.artifacts.segmentations import FragmentGraph
from ffnflow.errors import UserError
from ffnflow.geometry import Box, Vec3, half, has_thick_sections, show, vec3
from ffnflow.metrics.counts import Counts
from ffnflow.segmentation.agglomeration import graph_of_pairs
from ffnflow.segmentation.flooding import BLOCKED, Flood, Network, intersect
from ffnflow.segmentation.regrowth import agreement, closest_approaches
from ffnflow.segmentation.seeds import find_seeds
from ffnflow.settings.ffn import FfnRun
from ffnflow.stages.segmenter import Segmenter, Subject
from ffnflow.stages.sharing import with_progress
from ffnflow.tasks.ffn.flood_network import flood_network

log = logging.getLogger(__name__)

_OF_AGGLOMERATION = {"regrow_radius", "min_recovered", "max_deleted"}
_REGROW_RADIUS = 50


def _reporting(network: Network) -> Network:
    """The first objects are the largest, and one may take an hour."""
    passes, logged = 0, time.monotonic()

    def run(image: np.ndarray, canvas: np.ndarray) -> np.ndarray:
        nonlocal passes, logged
        passes += 1
        if (now := time.monotonic()) > logged + 60:
            log.info(f"{passes:,} passes so far")
            logged = now
        return network(image, canvas)

    return run


class FloodSegmenter(Segmenter):
    def __init__(
        self,
        card: FfnCard,
        subject: Subject,
        arrays: Arrays,
        cache: Path | None,
        network: Network | None = None,  # if it has been built already
    ) -> None:
        self._card, self._settings, self._network = card, card.segmentation, network
        self._geometry = FfnRun(model=card.model).geometry
        self._padding: Vec3 = half(self._geometry.fov) if self._settings.pad else (0, 0, 0)
        shape = subject.region.shape
        self._inner = Box.of_shape(shape).shift(self._padding)
        if not self._inner.grow(self._padding).shrink(half(self._geometry.fov)).voxels:
            raise UserError(
                f"The FOV ({show(self._geometry.fov)}) does not fit in {show(shape)} voxels. "
                "Choose a larger box, or leave padding on."
            )
        super().__init__(subject, arrays, cache)

    def _rules(self) -> Any:
        unused = {"threshold", *(() if self._settings.agglomerate else _OF_AGGLOMERATION)}
        card = self._card
        return card.model.changed(), card.thresholds.changed(), self._settings.changed(unused)

    def _seen(self) -> Box:
        return self._subject.box.grow(self._padding)

    def _step_before(self) -> Segmenter | None:
        for step in ("agglomerate", "consensus"):
            if getattr(self._settings, step):
                settings = self._settings.model_copy(update={step: False})
                card = self._card.model_copy(update={"segmentation": settings})
                return FloodSegmenter(card, self._subject, self._arrays, self._cache, self._network)
        return None

    def _make(self, earlier: FragmentGraph | None) -> FragmentGraph:
        card, subject = self._card, self._subject
        image = subject.volume.channels(self._seen())
        subject.image.check_scale(image[..., 0])
        network = self._network or flood_network(card.model, self._geometry, self._arrays)
        flood = Flood(_reporting(network), image, self._geometry, card.thresholds, self._settings)
        owners = np.full(flood.box.shape, BLOCKED, np.int32)
        inner = owners[self._inner.slices]
        inner[...] = earlier.fragments if earlier else 0
        inner[subject.excluded()] = BLOCKED
        if not earlier:
            return self._fill(flood, image[..., 0], owners == BLOCKED)
        if self._settings.agglomerate:
            return self._agglomerate(flood, owners, earlier)
        return self._consensus(flood, owners, earlier)

    def _fill(self, flood: Flood, image: np.ndarray, blocked: np.ndarray) -> FragmentGraph:
        subject, style = self._subject, self._settings.seeds
        is_flat = has_thick_sections(subject.voxel_size) or not subject.spans_sections
        per_section = style == "per_section" if style else is_flat
        centers = flood.box.shrink(half(self._geometry.fov))
        found = map(vec3, find_seeds(image, subject.voxel_size, per_section))
        seeds = [seed for seed in found if seed in centers]
        log.info(f"Flood filling {show(self._inner.shape)} voxels from {len(seeds):,} seeds.")
        owners, origins, tally = flood.fill(with_progress(seeds, "seed", are_alike=False), blocked)
        origins_inside = np.array(origins, int).reshape(-1, 3) - self._padding
        return replace(self._graph(owners, tally), seeds=origins_inside)

    def _consensus(self, flood: Flood, owners: np.ndarray, first: FragmentGraph) -> FragmentGraph:
        seeds = list(map(vec3, first.seeds[::-1] + self._padding))
        log.info(f"Flood filling again, from the {len(seeds):,} accepted seeds in reverse order.")
        second = flood.fill(with_progress(seeds, "seed", are_alike=False), owners == BLOCKED)
        pieces, dropped = intersect(owners, second.owners, self._settings.min_segment_size)
        return self._graph(pieces, Counts(passes=second.tally["passes"], pieces_too_small=dropped))

    def _agglomerate(self, flood: Flood, owners: np.ndarray, given: FragmentGraph) -> FragmentGraph:
        subject, size = self._subject, self._subject.voxel_size
        across = _REGROW_RADIUS // (1 + has_thick_sections(size))
        usual = map(max, (across, _REGROW_RADIUS, _REGROW_RADIUS), self._geometry.radius)
        z, y, x = self._settings.regrow_radius or usual
        radius, axes = ((z, y, x), (0, 1, 2)) if subject.spans_sections else ((0, y, x), (1, 2))
        one_move = max(np.multiply(self._geometry.deltas, size))
        pairs, places = closest_approaches(given.fragments, subject.spacing, one_move, axes)
        log.info(f"Growing {len(pairs):,} pairs of segments again.")
        scores, passes = np.zeros(len(pairs)), 0
        for index in with_progress(range(len(pairs)), "pair"):
            box = Box.around(vec3(places[index] + self._padding), (1, 1, 1)).grow(radius)
            scores[index], spent = agreement(flood, owners, pairs[index], box & flood.box, size)
            passes += spent
        graph = graph_of_pairs(given.fragments, pairs, scores, places)
        return replace(graph, tally={"passes": passes})

    def _graph(self, owners: np.ndarray, tally: Counts) -> FragmentGraph:
        fragments = owners[self._inner.slices].clip(0).astype(np.uint32)
        no_pairs = np.empty((0, 2)), np.empty(0), np.empty((0, 3), int)
        return replace(graph_of_pairs(fragments, *no_pairs), tally=tally)
