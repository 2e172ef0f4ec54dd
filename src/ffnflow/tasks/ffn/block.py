"""The three steps of flood filling one block. Each goes on from where it was stopped."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ffnflow.artifacts.savepoints import saved_loop
from ffnflow.artifacts.segmentations import FragmentGraph
from ffnflow.geometry import Box, Vec3, half, has_thick_sections, vec3
from ffnflow.inference.image import Image
from ffnflow.metrics.counts import Counts
from ffnflow.runtime.progress import Progress
from ffnflow.segmentation.agglomeration import graph_of_pairs
from ffnflow.segmentation.flooding import BLOCKED, Flood, Network, intersect
from ffnflow.segmentation.regrowth import agreement, closest_approaches
from ffnflow.segmentation.seeds import find_seeds
from ffnflow.settings.cards import FfnCard

_REGROW_RADIUS, _REGROW_THICK_SECTIONS = 50, 25


class FloodedBlock:
    """Its own arrays include the padding, and the graphs that it takes and returns do not."""

    def __init__(
        self, card: FfnCard, image: Image, box: Box, network: Network, saves: Path
    ) -> None:
        self._settings, self._geometry = card.segmentation, card.geometry
        self._image, self._network, self._saves = image, network, saves
        self._spans_sections = card.model.spans_sections
        self._padding: Vec3 = half(self._geometry.fov) if self._settings.pad else (0, 0, 0)
        self._inner = Box.of_shape(box.shape).shift(self._padding)
        self._channels = channels = image.read(box.grow(self._padding))
        self._excluded = image.left_out(box)
        self._flood = Flood(self._pass, channels, card.geometry, card.thresholds, card.segmentation)

    def filled(self) -> FragmentGraph:
        size, style = self._image.voxel_size, self._settings.seeds
        is_flat = has_thick_sections(size) or not self._spans_sections
        per_section = style == "per_section" if style else is_flat
        found = find_seeds(self._channels[..., 0], size, per_section)
        centers = self._flood.box.shrink(half(self._geometry.fov))
        seeds = found[((found >= centers.start) & (found < centers.stop)).all(axis=1)]
        owners, origins, tally = self._fill(seeds, "seeds")
        return replace(self._graph(owners, tally), seeds=origins - self._padding)

    def with_consensus(self, first: FragmentGraph) -> FragmentGraph:
        second, _, tally = self._fill(first.seeds[::-1] + self._padding, "seeds in reverse")
        least = self._settings.min_segment_size
        pieces, dropped = intersect(self._owners(first.fragments), second, least)
        tally = Counts(passes=tally["passes"], pieces_too_small=dropped)
        return self._graph(pieces, tally + first.tally)

    def agglomerated(self, given: FragmentGraph) -> FragmentGraph:
        size, flood, owners = self._image.voxel_size, self._flood, self._owners(given.fragments)
        across = _REGROW_THICK_SECTIONS if has_thick_sections(size) else _REGROW_RADIUS
        usual = map(max, (across, _REGROW_RADIUS, _REGROW_RADIUS), self._geometry.radius)
        z, y, x = self._settings.regrow_radius or usual
        radius, axes = ((z, y, x), (0, 1, 2)) if self._spans_sections else ((0, y, x), (1, 2))
        spacing, one_move = self._image.spacing(size), max(np.multiply(self._geometry.deltas, size))
        pairs, places = closest_approaches(given.fragments, spacing, one_move, axes)
        scores, tally = np.zeros(len(pairs)), Counts()

        def regrow(index: int) -> None:
            self._shown.reach(index)
            box = Box.around(vec3(places[index] + self._padding), (1, 1, 1)).grow(radius)
            scores[index], passes = agreement(flood, owners, pairs[index], box & flood.box, size)
            tally["passes"] += passes

        with Progress(len(pairs), "pairs of segments") as self._shown:
            saved_loop(self._saves / "pairs.npz", {"scores": scores}, tally, len(pairs), regrow)
        graph = graph_of_pairs(given.fragments, pairs, scores, places)
        return replace(graph, tally=tally + given.tally)

    def _fill(self, seeds: np.ndarray, nouns: str) -> tuple[np.ndarray, np.ndarray, Counts]:
        """The owners, the seed of each segment, and what became of all seeds."""
        owners, accepted, tally = self._owners(0), np.zeros(len(seeds), bool), Counts()
        is_settled = np.zeros(len(seeds), bool)

        def try_seed(index: int) -> None:
            if index == 0 or accepted[index - 1]:  # most seeds will be swallowed by a segment
                is_settled[:] = owners[*seeds.T] != 0
            is_settled[:index] = True
            self._shown.reach(int(np.count_nonzero(is_settled)))
            segment = int(np.count_nonzero(accepted)) + 1
            accepted[index] = self._flood.try_seed(vec3(seeds[index]), owners, segment, tally)

        state = {"owners": owners, "accepted": accepted}
        with Progress(len(seeds), nouns) as self._shown:
            saved_loop(self._saves / f"{nouns}.npz", state, tally, len(seeds), try_seed)
        return owners, seeds[accepted], tally

    def _pass(self, image: np.ndarray, canvas: np.ndarray) -> np.ndarray:
        self._shown.update(0)  # the first objects are the largest, and one may take an hour
        return self._network(image, canvas)

    def _owners(self, fragments: np.ndarray | int) -> np.ndarray:
        owners = np.full(self._flood.box.shape, BLOCKED, np.int32)
        owners[self._inner.slices] = fragments
        owners[self._inner.slices][self._excluded] = BLOCKED
        return owners

    def _graph(self, owners: np.ndarray, tally: Mapping[str, float]) -> FragmentGraph:
        fragments = owners[self._inner.slices].clip(0).astype(np.uint32)
        no_pairs = np.empty((0, 2)), np.empty(0), np.empty((0, 3), int)
        return replace(graph_of_pairs(fragments, *no_pairs), tally=tally)
