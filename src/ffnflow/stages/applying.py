"""Finds the driver for a saved model, for the rules that apply one and for the commands."""

from pathlib import Path

from ffnflow.artifacts.models import check_trusted, read_card, read_weights
from ffnflow.inference.driver import Driver
from ffnflow.inference.image import Image
from ffnflow.inference.method import Method
from ffnflow.runtime.machine import Machine
from ffnflow.settings.cards import ModelCard
from ffnflow.settings.jobs import ApplyJob
from ffnflow.settings.segmentation import BlockSettings
from ffnflow.settings.volumes import VolumeSource
from ffnflow.tasks.lookup import task_named


def method_of(
    model: Path, card: ModelCard, source: VolumeSource, settings: BlockSettings | None
) -> Method:
    image = Image(source, card)
    return task_named(card.task).method()(card, read_weights(model), image, image.blocks(settings))


def driver_of(job: ApplyJob, machine: Machine) -> Driver:
    card = read_card(job.model)
    check_trusted(job.model, card, job.network, "model.network")
    if job.tiles:
        card = card.model_copy(update={"segmentation": job.tiles})
    method = method_of(job.model, card, job.volume, job.blocks)
    batch_size = job.blocks.batch_size if job.blocks else None
    return Driver(method, job.path, machine, "set aside", job.force, batch_size)
