"""Applies a mask model to a volume, tile by tile on any number of ranks."""

import logging
from pathlib import Path

import numpy as np

from ffnflow import layout
from ffnflow.artifacts.documents import Arrays
from ffnflow.artifacts.groups import placement
from ffnflow.artifacts.models import (
    MaskCard,
    check_trusted,
    read_card,
    read_weights,
    weights_digest,
)
from ffnflow.artifacts.predictions import CLASSES, PREDICTION, PROBABILITIES, GrowingPrediction
from ffnflow.errors import UserError
from ffnflow.geometry import Box, negate, show
from ffnflow.runtime.devices import claim_device
from ffnflow.runtime.team import form_team
from ffnflow.settings.jobs import PredictJob
from ffnflow.settings.segmentation import PredictionSettings
from ffnflow.settings.training import BackendSettings
from ffnflow.settings.volumes import VolumeSource
from ffnflow.stages.image import Image, as_learnt
from ffnflow.stages.predictor import Predictor
from ffnflow.stages.runner import Machine
from ffnflow.stages.sharing import sole_writer, work_through
from ffnflow.tasks.mask.outputs import class_probabilities, classes_of
from ffnflow.volumes.references import location, version_of

log = logging.getLogger(__name__)


def predict_volume(job: PredictJob, machine: Machine) -> None:
    predict(job.model, job.volume, layout.prediction(job.label), job.settings, job.network, machine)


def predict(
    model: Path,
    source: VolumeSource,
    output: Path,
    settings: PredictionSettings,
    trusted_network: str | None,
    machine: Machine,
) -> None:
    comm, card = machine.comm, read_card(model)
    if not isinstance(card, MaskCard):
        raise UserError(f"{model} is a model of the task {card.task}; predict needs a mask model.")
    check_trusted(model, card, trusted_network, "--network")
    source, image_file = as_learnt(source, card), location(source.image)
    comm.ask_chief(PREDICTION.check_output, output, image_file)
    claim_device(form_team(comm, 0), BackendSettings(), machine.threads, machine.needs_gpu)
    image, arrays = Image(source, card), read_weights(model)
    predictor = Predictor(card, arrays, image, image.box, settings)
    tiles, channels = predictor.tiles, card.model.classes * settings.probabilities
    identity = {
        "model": [card.model_dump(mode="json"), weights_digest(arrays)],
        "image": version_of(source.image),
        "scale": [image.mean, image.stddev],
        "settings": settings.changed({"ranks"}),
    }
    attributes = placement(image.volume, image.box, image.voxel_size)
    growing = GrowingPrediction(output, image.box.shape, tiles.size, channels, attributes, identity)
    if comm.ask_chief(lambda: growing.store.is_whole):
        log.info(f"{output} already holds this prediction. Delete it to predict it again.")
        return

    def write(index: int) -> None:
        tile = tiles[index] & tiles.box
        arrays = _classify(predictor, image, card, settings, tile)
        growing.write(tile.shift(negate(tiles.box.start)), arrays)

    with sole_writer(output, comm):
        comm.ask_chief(growing.start)
        growing.open()
        log.info(f"Predicting in tiles of {show(tiles.size)}.")
        work_through(write, len(tiles), "tiles", growing.store.journal("tiles"), machine)
        comm.ask_chief(PREDICTION.check_output, output, image_file)  # days may have passed
        comm.ask_chief(growing.finish)
    log.info(f"Wrote {output}.")


def _classify(
    predictor: Predictor, image: Image, card: MaskCard, settings: PredictionSettings, tile: Box
) -> Arrays:
    blank = settings.blank_variance
    if blank is not None and image.volume.read(tile).var(dtype=np.float64) <= blank:
        certain = np.eye(card.model.classes, dtype=np.float32)[0]
        return {CLASSES: np.zeros((), np.uint8), PROBABILITIES: certain}  # these broadcast
    outputs = predictor(tile)
    arrays = {CLASSES: classes_of(outputs).numpy()}
    if settings.probabilities:
        arrays[PROBABILITIES] = class_probabilities(outputs, card.loss).numpy()
    return arrays
