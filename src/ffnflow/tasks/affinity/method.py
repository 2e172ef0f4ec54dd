"""Segments by affinities: the network predicts them, and a watershed cuts them into fragments."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit

from ffnflow.artifacts.documents import Arrays
from ffnflow.artifacts.parts import BLANK, Step, Worker
from ffnflow.artifacts.segmentations import Merges
from ffnflow.geometry import Box, Tiles, Window, even_parts, round_up, subtract
from ffnflow.inference.driver import Driver
from ffnflow.inference.method import Method
from ffnflow.inference.tiling import THREADS, averaged_over_flips, predict_tile, tiles_for
from ffnflow.segmentation.agglomeration import Part, merge_part_by_mean
from ffnflow.segmentation.fragments import fragments_of
from ffnflow.segmentation.learnt_parts import merge_part_by_trees
from ffnflow.segmentation.regions import bodies_of
from ffnflow.segmentation.stitching import cut_watershed
from ffnflow.settings.cards import AffinityCard

# From the affinities of a box, to its fragments and the affinities that they are merged by.
Fragmenter = Callable[[np.ndarray, Box], tuple[np.ndarray, np.ndarray]]


class AffinityMethod(Method[AffinityCard]):
    @property
    def revision(self) -> int:
        return 3

    def steps(self, driver: Driver) -> list[Step]:
        nouns, (_, parts) = "tiles" if self.blocks.is_whole else "blocks", self._parts()
        return [
            Step("network", nouns, len(parts), lambda: self._predictor(driver)),
            Step("watershed", "blocks", len(self.blocks), lambda: self._cutter(driver)),
        ]

    def merge(self, part: Part) -> tuple[Merges, Arrays]:
        if trees := self.card.trees_in_use:
            return merge_part_by_trees(part, trees, self.image.voxel_size)
        return merge_part_by_mean(part)

    def blank_piece(self) -> Arrays:
        offsets, is_learnt = self.card.model.shortest_offsets, bool(self.card.trees_in_use)
        fragments, nearest = np.zeros((1, 1, 1), np.uint32), np.zeros((1, 1, 1, len(offsets)), "f4")
        piece = cut_watershed(fragments, nearest, offsets, Box.of_shape((1, 1, 1)), is_learnt)
        if is_learnt:
            piece["bodies"] = bodies_of(fragments, nearest, grey=nearest[..., 0])
        return piece

    def predictor(self, window: Window) -> Callable[[Box], np.ndarray]:
        """Gives the affinities of a box, in the channels that the fragments are made of."""
        from ffnflow.models.dense import saved_network

        model, settings = self.card.model, self.card.segmentation
        channels = model.channels_for(settings)
        network = saved_network(model, window, self.weights, channels)
        offsets = [model.offsets[channel] for channel in channels]
        network = averaged_over_flips(network, window, settings.flips, offsets)

        def affinities_of(box: Box) -> np.ndarray:
            logits = predict_tile(network, window, self.image.read, box)
            return expit(logits, out=logits)

        return affinities_of

    def fragmenter(self, driver: Driver | None = None) -> Fragmenter:
        """With a `driver`, long work can be stopped and goes on."""
        model, settings, image = self.card.model, self.card.segmentation, self.image
        return lambda affinities, box: fragments_of(
            affinities, ~image.left_out(box), model, settings, image.voxel_size
        )

    def voxels_of_steps(self) -> list[int]:
        predicted = round_up(self.image.box.shape, self._parts()[0].output)
        return [math.prod(predicted), self.blocks.voxels_with_overlap]

    def _parts(self) -> tuple[Window, Tiles]:
        """One pass of the network, and what is predicted and stored at a time."""
        model, settings, size = self.card.model, self.card.segmentation, self.blocks.size
        if self.blocks.is_whole:
            return tiles_for(model, settings, self.image.box)
        tile = even_parts(size, settings.tile or model.usual_tile)
        return model.window(tile, settings.context), self.blocks

    def _stored(self, driver: Driver) -> Any:
        """Those of blocks are kept with the result, and so take one byte each."""
        model, arrays, part = self.card.model, driver.arrays, self._parts()[1].size
        offsets = [model.offsets[i] for i in model.channels_for(self.card.segmentation)]
        folder = driver.output.work if self.blocks.is_whole else arrays.folder
        dtype = "float32" if self.blocks.is_whole else "uint8"
        return arrays.create(folder / "affinities", dtype, len(offsets), part=part, offsets=offsets)

    def _predictor(self, driver: Driver) -> Worker:
        driver.start_network()
        (window, parts), stored = self._parts(), self._stored(driver)
        affinities_of = self.predictor(window)

        def predict(index: int) -> object:
            if self.image.is_all_left_out(parts[index]):
                return BLANK
            affinities = affinities_of(parts[index])
            affinities[self.image.left_out(parts[index])] = 0
            if not self.blocks.is_whole:
                affinities *= 255
                affinities = np.rint(affinities, out=affinities).astype(np.uint8)
            driver.arrays.write(stored, parts[index], affinities)
            return None

        return Worker(predict, THREADS)

    def _cutter(self, driver: Driver) -> Worker:
        model, image, cut_up = self.card.model, self.image, self.fragmenter(driver)
        stored, is_learnt = self._stored(driver), bool(self.card.trees_in_use)
        if is_learnt:
            driver.fit_grey_values()

        def cut(index: int) -> None:
            if driver.is_blank(index):
                return
            seen = self.blocks.with_overlap(index)
            affinities = stored[seen.slices].read().result()
            if not self.blocks.is_whole:
                affinities = affinities / np.float32(255)
            fragments, nearest = cut_up(affinities, seen)
            core = self.blocks.core(index)
            piece = cut_watershed(fragments, nearest, model.shortest_offsets, core, is_learnt)
            if is_learnt:
                corner = subtract(self.blocks[index].start, self.blocks.box.start)
                grey = image.read(self.blocks[index])[..., 0]
                piece["bodies"] = bodies_of(piece["fragments"], nearest[core.slices], grey, corner)
            driver.write_piece(index, piece, {})

        return Worker(cut)
