"""Predicts the class of each voxel, tile by tile."""

import numpy as np

from ffnflow.artifacts.groups import CLASSES, PREDICTION, PROBABILITIES
from ffnflow.artifacts.parts import Step, Worker
from ffnflow.inference.driver import Driver
from ffnflow.inference.method import Method
from ffnflow.inference.tiling import predict_tile, tiles_for
from ffnflow.settings.cards import MaskCard


class MaskMethod(Method[MaskCard]):
    kind = PREDICTION

    def steps(self, driver: Driver) -> list[Step]:
        _, tiles = tiles_for(self.card.model, self.card.segmentation, self.image.box)
        return [Step("network", "tiles", len(tiles), lambda: self._predictor(driver))]

    def _predictor(self, driver: Driver) -> Worker:
        driver.start_network()
        from ffnflow.models.dense import saved_network
        from ffnflow.tasks.mask.outputs import class_probabilities, classes_of

        model, settings, draft = self.card.model, self.card.segmentation, driver.output.draft
        window, tiles = tiles_for(model, settings, self.image.box)
        network = saved_network(model, window, self.weights)
        classes, probabilities = driver.array(draft / CLASSES, "uint8", part=tiles.size), None
        if settings.probabilities:
            folder = draft / PROBABILITIES
            probabilities = driver.array(folder, "float32", model.classes, part=tiles.size)
        background = np.eye(model.classes, dtype=np.float32)[0]

        def predict(index: int) -> None:
            tile, most = tiles[index], settings.blank_variance
            if most is not None and self.image.volume.image(tile).var(dtype=np.float64) <= most:
                if probabilities is not None:
                    driver.write(probabilities, tile, background)
                return
            outputs = predict_tile(network, window, self.image.read, tile)
            driver.write(classes, tile, classes_of(outputs).numpy())
            if probabilities is not None:
                of_classes = class_probabilities(outputs, self.card.loss).numpy()
                driver.write(probabilities, tile, of_classes)

        return Worker(predict)
