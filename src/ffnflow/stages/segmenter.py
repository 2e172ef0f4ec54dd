"""What the two ways to segment a volume share. The volume is held in memory."""

import copy
import functools
import hashlib
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ffnflow.artifacts import groups
from ffnflow.artifacts.documents import Arrays
from ffnflow.artifacts.models import SegmentingCard, weights_digest
from ffnflow.artifacts.segmentations import (
    SEGMENTATION,
    FragmentGraph,
    read_graph,
    write_segmentation,
)
from ffnflow.artifacts.statistics import NormalisedVolume
from ffnflow.geometry import Box, VoxelSize
from ffnflow.metrics.counts import Counts
from ffnflow.segmentation.agglomeration import lookup_table
from ffnflow.stages.image import Image

_REVISION = 1  # raise it when the same settings give other fragments, or stored graphs stay in use
_SECTIONS_APART = 1e4  # times as far as they are, so that nothing is near in another section


class Subject:
    """A volume's labelled box, or else its whole box, as one model sees it."""

    def __init__(self, volume: NormalisedVolume, card: SegmentingCard) -> None:
        source = volume.source.model_copy(update={"voxel_size": volume.voxel_size})
        self.volume, self.image = volume, Image(source, card)
        self.box = volume.label_box
        self.voxel_size: VoxelSize = volume.voxel_size or card.voxel_size or (1, 1, 1)
        self.spans_sections = card.model.spans_sections

    def part(self, box: Box) -> "Subject":
        part = copy.copy(self)
        part.box = box
        return part

    @property
    def region(self) -> Box:
        """In the image's voxels."""
        return self.box.shift(self.volume.offset)

    @property
    def spacing(self) -> VoxelSize:
        """The voxel size, for finding what is nearest."""
        z, y, x = self.voxel_size
        return z if self.spans_sections else z * _SECTIONS_APART, y, x

    def excluded(self) -> np.ndarray:
        return self.volume.excluded(self.box)


class Segmenter(ABC):
    """For one model and one volume. Graphs are kept in the folder `cache`, if one is given."""

    def __init__(self, subject: Subject, arrays: Arrays, cache: Path | None) -> None:
        self._subject, self._arrays, self._cache = subject, arrays, cache
        self._cached = cache / f"{self._made_from[:16]}.h5" if cache else None

    @abstractmethod
    def _rules(self) -> Any:
        """The settings that decide the graph."""

    @abstractmethod
    def _seen(self) -> Box:
        """The part of the volume that the network reads."""

    @abstractmethod
    def _make(self, earlier: FragmentGraph | None) -> FragmentGraph:
        """`earlier` is that of the step before."""

    def _step_before(self) -> "Segmenter | None":
        return None

    def cached_files(self) -> set[Path]:
        before = self._step_before()
        return set(filter(None, [self._cached])) | (before.cached_files() if before else set())

    def graph(self, output: Path | None = None) -> FragmentGraph:
        """The network runs unless the cache, or an earlier `output`, has this very graph."""
        for stored in filter(None, (output, self._cached)):
            if SEGMENTATION.made_from(stored) == self._made_from:
                return read_graph(stored)
        earlier = before.graph(output) if (before := self._step_before()) else None
        started = time.monotonic()
        graph = self._make(earlier)
        tally = Counts(graph.tally) + {"inference_seconds": time.monotonic() - started}
        graph = replace(graph, tally=tally + (earlier.tally if earlier else {}))
        if self._cached:
            self.write(self._cached, graph, 1)
        return graph

    def write(self, path: Path, graph: FragmentGraph, threshold: float) -> None:
        subject = self._subject
        place = groups.placement(subject.image.volume, subject.region, subject.volume.voxel_size)
        lookup = lookup_table(graph, threshold)
        write_segmentation(path, graph, lookup, self._made_from, place | {"threshold": threshold})

    @functools.cached_property
    def _made_from(self) -> str:
        subject, volume, content = self._subject, self._subject.volume, hashlib.sha256()
        for box in (self._seen() & volume.image_box).blocks((16, 1024, 1024)):
            content.update(volume.channels(box).tobytes())
        content.update(np.packbits(subject.excluded()).tobytes())
        place = str(subject.region), str(subject.image.box), subject.voxel_size
        return groups.digest(
            [_REVISION, self._rules(), place, weights_digest(self._arrays), content.hexdigest()]
        )
