"""Judges an affinity model by its segmentations of whole held-out volumes."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ffnflow import layout
from ffnflow.geometry import Box, add, half
from ffnflow.io.atomic import atomic_folder
from ffnflow.io.documents import Arrays
from ffnflow.io.models import AffinityCard, ModelCard, read_card
from ffnflow.io.segmentations import SEGMENTATION
from ffnflow.io.statistics import NormalisedVolume
from ffnflow.metrics.counts import Counts
from ffnflow.metrics.overlaps import Overlaps, segmentation_scores
from ffnflow.metrics.overlays import segment_overlays
from ffnflow.segmentation.agglomeration import lookup_table
from ffnflow.settings.stages import MOST_PICTURES
from ffnflow.stages.held_out import Assessment
from ffnflow.stages.predictor import Image
from ffnflow.stages.segmenting import Segmenter
from ffnflow.training.examples import Examples

THRESHOLDS = [step / 50 for step in range(1, 51)]
_UNCHOSEN = 0.5  # without a validation volume
_PICTURE = (1, 256, 256)


class _Segmented:
    """One volume's fragments, and their overlaps with its truth."""

    def __init__(
        self, volume: NormalisedVolume, card: AffinityCard, arrays: Arrays, files: layout.RunFiles
    ) -> None:
        self._volume, box = volume, volume.label_box
        image, region = Image(volume.source, card), box.shift(volume.offset)
        self.segmenter = Segmenter(card, arrays, image, region, volume.excluded(box))
        self.stored = files.fragments / f"{self.segmenter.made_from[:16]}.h5"
        self.graph = self.segmenter.graph(self.stored)
        if not SEGMENTATION.made_from(self.stored):
            self.segmenter.write(self.stored, self.graph, 1)
        labels = volume.labels(box)
        self._truth = labels * volume.known(box, labels)
        self._spans_sections = card.model.spans_sections

    @functools.cached_property
    def _tables(self) -> list[Overlaps]:
        """The sections of a 2-D stack have nothing to do with each other."""
        tables = list(map(Overlaps.of, self._truth, self.graph.fragments))
        return [Overlaps.total(tables)] if self._spans_sections else tables

    def counts(self, threshold: float) -> Counts:
        lookup = lookup_table(self.graph, threshold)
        return sum((table.relabelled(lookup).counts() for table in self._tables), Counts())

    def slices(self, threshold: float, most: int) -> list[tuple[dict[str, Any], np.ndarray]]:
        """The middles of evenly spaced sections, each with its own scores and its picture."""
        volume, box, found = self._volume, self._volume.label_box, []
        lookup = lookup_table(self.graph, threshold)
        _, y, x = add(box.start, half(box.shape))
        labelled = np.flatnonzero(self._truth.any(axis=(1, 2))) + box.start[0]
        for z in labelled[:: -(-len(labelled) // most)].tolist():
            shown = Box.around((z, y, x), _PICTURE) & box
            truth = self._truth[shown.slices_in(box)][0]
            segments = lookup[self.graph.fragments[shown.slices_in(box)][0]]
            place = {"volume": volume.source.name, "center": add((z, y, x), volume.offset)}
            picture = segment_overlays(volume.channels(shown)[0, ..., 0], truth, segments)
            if truth.any():
                found.append(({**place, **_result(Overlaps.of(truth, segments).counts())}, picture))
        return found


def _result(counts: Counts) -> dict[str, Any]:
    return {"scores": segmentation_scores(counts), "counts": {"voxels": counts["voxels"]}}


class SegmentScorer:
    """Graphs are kept for every checkpoint tried, so that a new threshold runs no network."""

    headline: Sequence[str] = ("voi_split", "voi_merge", "adapted_rand_error", "threshold")

    def __init__(
        self,
        card: AffinityCard,
        held_out: Mapping[str, Examples],
        files: layout.RunFiles,
        initial_model: Path | None,
    ) -> None:
        self._initial_model = initial_model
        self._card, self._held_out, self._files = card, held_out, files
        self._used: set[str] = set()

    def assess(self, role: str, arrays: Arrays, chosen: Assessment | None) -> Assessment:
        volumes = self._held_out[role].volumes
        by_volume, curve = {}, dict.fromkeys(self._thresholds(chosen), Counts())
        for name, volume in volumes.items():
            segmented = self._segment(volume, arrays)
            by_volume[name] = {threshold: segmented.counts(threshold) for threshold in curve}
            curve = {
                threshold: curve[threshold] + by_volume[name][threshold] for threshold in curve
            }
            del segmented  # before the next one is made
        scores = {threshold: segmentation_scores(counts) for threshold, counts in curve.items()}
        threshold = self._threshold(chosen)
        best = min(THRESHOLDS, key=lambda one: (scores[one]["voi"], abs(one - _UNCHOSEN)))
        if role == "validation" and self._card.segmentation.threshold is None:
            threshold = best

        slices, most = [], -(-MOST_PICTURES // len(volumes))
        for volume in volumes.values():  # again, so that one volume is held at a time
            slices += self._segment(volume, arrays).slices(threshold, most)
        slices.sort(key=lambda one: one[0]["scores"]["voi"])
        result = _result(curve[threshold])
        result["scores"] |= {
            "threshold": threshold,
            "sections_alone": not self._card.model.spans_sections,
        }
        result |= {
            "volumes": {name: _result(counts[threshold]) for name, counts in by_volume.items()},
            "patches": [patch for patch, _ in slices],
            "curve": [{"threshold": one, **scores[one]} for one in scores],
        }
        pictures = {str(rank): picture for rank, (_, picture) in enumerate(slices)}
        # By the best threshold, so that a given one does not choose another checkpoint.
        return Assessment((-scores[best]["voi"],), result, pictures)

    def finish(self, arrays: Arrays, chosen: Assessment | None) -> ModelCard:
        threshold, files = self._threshold(chosen), self._files
        with atomic_folder(files.segmentations) as folder:
            for examples in self._held_out.values():
                for name, volume in examples.volumes.items():
                    segmented = self._segment(volume, arrays)
                    segmented.segmenter.write(folder / f"{name}.h5", segmented.graph, threshold)
        for stale in files.fragments.glob("*"):
            if stale.name not in self._used:
                stale.unlink()
        settings = self._card.segmentation.model_copy(update={"threshold": threshold})
        return self._card.model_copy(update={"segmentation": settings})

    def _segment(self, volume: NormalisedVolume, arrays: Arrays) -> _Segmented:
        segmented = _Segmented(volume, self._card, arrays, self._files)
        self._used.add(segmented.stored.name)
        return segmented

    def _threshold(self, chosen: Assessment | None) -> float:
        if chosen:
            return chosen.result["scores"]["threshold"]
        cards = [self._card, *map(read_card, filter(None, [self._initial_model]))]
        given = (card.segmentation.threshold for card in cards if isinstance(card, AffinityCard))
        return next((one for one in given if one is not None), _UNCHOSEN)

    def _thresholds(self, chosen: Assessment | None) -> list[float]:
        return sorted({*THRESHOLDS, self._threshold(chosen)})
