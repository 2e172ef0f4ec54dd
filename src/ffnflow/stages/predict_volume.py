"""Applies a mask model to a volume, tile by tile on any number of ranks."""

import logging
import operator
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from ffnflow import layout
from ffnflow.errors import InterruptedRun, UserError
from ffnflow.geometry import Box, negate, show
from ffnflow.io.documents import Arrays
from ffnflow.io.groups import placement
from ffnflow.io.lock import Lock
from ffnflow.io.models import MaskCard, check_trusted, read_card, read_weights, weights_digest
from ffnflow.io.predictions import CLASSES, PREDICTION, PROBABILITIES, GrowingPrediction
from ffnflow.io.volumes import split_reference
from ffnflow.models.mask import class_probabilities, classes_of
from ffnflow.settings.jobs import PredictJob
from ffnflow.settings.segmentation import PredictionSettings
from ffnflow.settings.training import BackendSettings
from ffnflow.settings.volumes import VolumeSource
from ffnflow.stages.predictor import Image, Predictor, with_progress
from ffnflow.stages.runner import Machine
from ffnflow.tiling import Tiles
from ffnflow.training.devices import claim_device
from ffnflow.training.team import form_team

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
    image_file, dataset = split_reference(source.image)
    comm.ask_chief(PREDICTION.check_output, output, image_file)
    claim_device(form_team(comm, 0), BackendSettings(), machine.threads, machine.needs_gpu)
    image, arrays = Image(source, card), read_weights(model)
    predictor = Predictor(card, arrays, image, image.box, settings)
    tiles, channels = predictor.tiles, card.model.classes * settings.probabilities
    channel = source.image.rpartition("[")[2] if source.image.endswith("]") else None
    identity = {
        "model": [card.model_dump(mode="json"), weights_digest(arrays)],
        "image": [str(image_file.resolve()), dataset, channel, image_file.stat().st_mtime_ns],
        "scale": [image.mean, image.stddev],
        "settings": settings.changed({"ranks"}),
    }
    attributes = placement(image.volume, image.box, image.voxel_size)
    growing = GrowingPrediction(output, image.box.shape, tiles.size, channels, attributes, identity)
    if comm.ask_chief(growing.is_finished):
        log.info(f"{output} already holds this prediction. Delete it to predict it again.")
        return
    lock = layout.unfinished(output).with_suffix(".lock")
    with Lock(lock, f"{output} is already being written") if comm.rank == 0 else nullcontext():
        waiting = np.flatnonzero(~comm.ask_chief(growing.start, len(tiles)))
        log.info(f"{len(waiting):,} of {len(tiles):,} tiles of {show(tiles.size)} to predict.")
        growing.open()
        mine = np.array_split(waiting, comm.size)[comm.rank].tolist()
        classify = partial(_classify, predictor, image, card, settings)
        done = _work_through(mine, tiles, classify, growing, machine.stop_request.is_set)
        if (done := comm.combine(done, operator.add)) < len(waiting):
            message = f"Stopped on a signal with {len(waiting) - done:,} tiles to go."
            raise InterruptedRun(f"{message} The same command continues.", progressed=done > 0)
        comm.ask_chief(PREDICTION.check_output, output, image_file)  # days may have passed
        comm.ask_chief(growing.finish)
        lock.unlink(missing_ok=True)
    log.info(f"Wrote {output}.")


def _work_through(
    indices: list[int],
    tiles: Tiles,
    classify: Callable[[Box], Arrays],
    growing: GrowingPrediction,
    stop: Callable[[], bool],
) -> int:
    """Returns how many tiles were written."""
    journal = uuid.uuid4().hex
    for done, index in enumerate(with_progress(indices, "this rank's tile")):
        if stop():
            return done
        tile = tiles[index] & tiles.box
        growing.write(tile.shift(negate(tiles.box.start)), classify(tile), index, journal)
    return len(indices)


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
