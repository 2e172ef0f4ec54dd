"""Segments by affinities: the network predicts them, and a watershed cuts them into fragments."""

import math
from typing import Any

import numpy as np
from scipy.special import expit

from ffnflow.artifacts.parts import Step, Worker
from ffnflow.artifacts.segmentations import Edges, Merges
from ffnflow.geometry import Tiles, Window, round_up, vec3
from ffnflow.inference.driver import Driver
from ffnflow.inference.method import Method
from ffnflow.inference.tiling import predict_tile, tiles_for
from ffnflow.segmentation.agglomeration import merge_by_mean
from ffnflow.segmentation.fragments import fragments_of
from ffnflow.segmentation.stitching import cut_watershed
from ffnflow.settings.cards import AffinityCard


class AffinityMethod(Method[AffinityCard]):
    def steps(self, driver: Driver) -> list[Step]:
        nouns, (_, parts) = "tiles" if self.blocks.is_whole else "blocks", self._parts()
        return [
            Step("network", nouns, len(parts), lambda: self._predictor(driver)),
            Step("watershed", "blocks", len(self.blocks), lambda: self._cutter(driver)),
        ]

    def merge(self, edges: Edges) -> Merges:
        return merge_by_mean(edges)

    def voxels_of_steps(self) -> list[int]:
        predicted = round_up(self.image.box.shape, self._parts()[0].output)
        return [math.prod(predicted), self.blocks.voxels_with_overlap]

    def _parts(self) -> tuple[Window, Tiles]:
        """One pass of the network, and what is predicted and stored at a time."""
        model, settings, size = self.card.model, self.card.segmentation, self.blocks.size
        if self.blocks.is_whole:
            return tiles_for(model, settings, self.image.box)
        # Passes of equal size, so that the last one of a block is not mostly wasted.
        passes = np.ceil(np.divide(size, settings.tile or model.usual_tile))
        return model.window(vec3(np.ceil(size / passes)), settings.context), self.blocks

    def _stored(self, driver: Driver) -> Any:
        """Those of blocks are kept with the result, and so take one byte each."""
        model, arrays, part = self.card.model, driver.arrays, self._parts()[1].size
        offsets = [model.offsets[i] for i in model.channels_for(self.card.segmentation)]
        folder = driver.output.work if self.blocks.is_whole else arrays.folder
        dtype = "float32" if self.blocks.is_whole else "uint8"
        return arrays.create(folder / "affinities", dtype, len(offsets), part=part, offsets=offsets)

    def _predictor(self, driver: Driver) -> Worker:
        driver.start_network()
        from ffnflow.models.dense import saved_network

        model, (window, parts), stored = self.card.model, self._parts(), self._stored(driver)
        channels = model.channels_for(self.card.segmentation)
        network = saved_network(model, window, self.weights, channels)

        def predict(index: int) -> None:
            left_out = self.image.left_out(parts[index])
            if left_out.all():
                return
            affinities = expit(predict_tile(network, window, self.image.read, parts[index]))
            affinities[left_out] = 0
            if not self.blocks.is_whole:
                affinities = np.rint(255 * affinities).astype(np.uint8)
            driver.arrays.write(stored, parts[index], affinities)

        return Worker(predict)

    def _cutter(self, driver: Driver) -> Worker:
        model, settings, image = self.card.model, self.card.segmentation, self.image
        stored = self._stored(driver)
        offsets = [model.offsets[channel] for channel in model.shortest]

        def cut(index: int) -> None:
            seen = self.blocks.with_overlap(index)
            affinities = stored[seen.slices].read().result()
            if not self.blocks.is_whole:
                affinities = affinities / np.float32(255)
            tissue = ~image.left_out(seen)
            fragments, nearest = fragments_of(affinities, tissue, model, settings, image.voxel_size)
            piece = cut_watershed(fragments, nearest, offsets, self.blocks.core(index))
            driver.write_piece(index, piece, {})

        return Worker(cut)
