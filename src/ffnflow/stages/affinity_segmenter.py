"""Segments with an affinity model: prediction, fragments, and their graph."""

import logging
from pathlib import Path
from typing import Any

import fastremap
import numpy as np
from scipy.special import expit

from ffnflow.artifacts.documents import Arrays
from ffnflow.artifacts.models import AffinityCard
from ffnflow.artifacts.segmentations import FragmentGraph
from ffnflow.geometry import Box, show
from ffnflow.segmentation.agglomeration import agglomerate
from ffnflow.segmentation.fragments import fragments_of
from ffnflow.stages.predictor import Predictor
from ffnflow.stages.segmenter import Segmenter, Subject
from ffnflow.stages.sharing import with_progress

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
        return window.input_for(self._subject.box)

    def _make(self, earlier: FragmentGraph | None) -> FragmentGraph:
        model, settings, subject = self._card.model, self._card.segmentation, self._subject
        affinities = self._predict(model.channels_for(settings), excluded := subject.excluded())
        fragments, nearest = fragments_of(affinities, model, settings, subject.voxel_size)
        if excluded.any():  # the ids must stay dense
            fragments = fastremap.renumber(fragments * ~excluded)[0].astype(np.uint32)
        return agglomerate(fragments, nearest, [model.offsets[i] for i in model.shortest])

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
