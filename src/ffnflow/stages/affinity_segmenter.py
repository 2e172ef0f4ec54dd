"""Segments with an affinity model: prediction, fragments, and their graph."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from ffnflow.geometry import Box, has_thick_sections, show
from ffnflow.io.documents import Arrays
from ffnflow.io.models import AffinityCard
from ffnflow.io.segmentations import FragmentGraph
from ffnflow.segmentation.agglomeration import agglomerate
from ffnflow.segmentation.fragments import find_fragments, mutex_segments
from ffnflow.stages.predictor import Predictor, with_progress
from ffnflow.stages.segmenter import Segmenter, Subject

log = logging.getLogger(__name__)


class AffinitySegmenter(Segmenter):
    def __init__(
        self, card: AffinityCard, subject: Subject, arrays: Arrays, cache: Path | None
    ) -> None:
        self._card = card
        super().__init__(subject, arrays, cache)

    def _rules(self) -> Any:
        return self._card.model.changed(), self._card.segmentation.changed({"threshold"})

    def _seen(self) -> Box:
        settings = self._card.segmentation
        window = self._card.model.window(settings.tile, settings.context)
        return window.input_for(self._subject.volume.label_box)

    def _make(self, earlier: FragmentGraph | None) -> FragmentGraph:
        model, settings, size = self._card.model, self._card.segmentation, self._subject.voxel_size
        shortest, offsets, excluded = model.shortest, model.offsets, self._subject.excluded()
        if settings.method == "mutex":
            affinities = self._predict(list(range(len(offsets))), excluded)
            nearest = affinities[..., shortest]
            seeds = mutex_segments(affinities, offsets, shortest)
        else:
            nearest, seeds = self._predict(shortest, excluded), None
        per_section = settings.per_section
        if per_section is None:
            per_section = has_thick_sections(size)
        per_section |= not model.spans_sections
        fragments = find_fragments(nearest, size, per_section, settings.seed_radius, seeds)
        fragments[excluded] = 0
        return agglomerate(fragments, nearest, [offsets[i] for i in shortest])

    def _predict(self, channels: list[int], excluded: np.ndarray) -> np.ndarray:
        card, image, region = self._card, self._subject.image, self._subject.region
        log.info(f"Predicting {show(region.shape)} voxels of {image.volume.reference}.")
        predict = Predictor(card, self._arrays, image, region, card.segmentation, channels)
        affinities = np.empty((*region.shape, len(channels)), np.float32)
        for index in with_progress(range(len(predict.tiles)), "tile"):
            tile = predict.tiles[index] & region
            affinities[tile.slices_in(region)] = expit(predict(tile))
        affinities[excluded] = 0
        return affinities
