"""A saved model: a folder with `model.json` and `weights.npz`. Neither holds code or pickles."""

import hashlib
from pathlib import Path
from typing import Any, Literal

from ffnflow.artifacts.atomic import atomic_folder
from ffnflow.artifacts.documents import Arrays, read_archive, read_json, write_archive, write_json
from ffnflow.errors import UserError
from ffnflow.geometry import VoxelSize
from ffnflow.settings.affinity_networks import AnyAffinityNetwork
from ffnflow.settings.base import Settings, explained
from ffnflow.settings.dense import CustomDenseNetwork
from ffnflow.settings.ffn import Thresholds
from ffnflow.settings.mask import MaskLossName
from ffnflow.settings.mask_networks import AnyMaskNetwork
from ffnflow.settings.networks import AnyNetwork, CustomNetwork
from ffnflow.settings.runs import Run
from ffnflow.settings.segmentation import AgglomerationSettings, FloodSettings

_CARD, _WEIGHTS = "model.json", "weights.npz"
_OUR_FILES = {_CARD, _WEIGHTS, ".snakemake_timestamp"}


class Normalisation(Settings):
    mean: float
    stddev: float
    per_volume: bool  # each volume was scaled by its own statistics; these are their averages
    equalised: bool = False  # the training images went through CLAHE


class _Card(Settings):
    voxel_size: VoxelSize | None
    normalisation: Normalisation
    step: int


class FfnCard(_Card):
    task: Literal["ffn"]
    model: AnyNetwork
    thresholds: Thresholds
    segmentation: FloodSettings = FloodSettings()


class MaskCard(_Card):
    task: Literal["mask"]
    model: AnyMaskNetwork
    loss: MaskLossName  # says what the outputs mean


class AffinityCard(_Card):
    task: Literal["affinity"]
    model: AnyAffinityNetwork
    segmentation: AgglomerationSettings


DenseCard = MaskCard | AffinityCard
SegmentingCard = FfnCard | AffinityCard
ModelCard = FfnCard | DenseCard


def card_of(
    run: Run, voxel_size: VoxelSize | None, normalisation: Normalisation, step: int
) -> ModelCard:
    shared: dict[str, Any] = {
        "voxel_size": voxel_size,
        "normalisation": normalisation,
        "step": step,
    }
    if run.task == "mask":
        return MaskCard(task=run.task, model=run.model, loss=run.loss_name, **shared)
    if run.task == "affinity":
        settings = run.segmentation or AgglomerationSettings()
        return AffinityCard(task=run.task, model=run.model, segmentation=settings, **shared)
    if run.segmentation:
        shared["segmentation"] = next(iter(run.trials), run.segmentation.base)
    return FfnCard(task=run.task, model=run.model, thresholds=run.thresholds, **shared)


def check_trusted(folder: Path, card: ModelCard, trusted: str | None, where: str) -> None:
    needs_code = isinstance(card.model, CustomNetwork | CustomDenseNetwork)
    if needs_code and card.model.network != trusted:
        raise UserError(
            f"{folder} needs the code {card.model.network}, and a data file may not name code to "
            f"import. If you trust it, give it as {where}."
        )


def save_model(folder: Path, card: ModelCard, weights: Arrays) -> None:
    if folder.exists() and not (
        folder.is_dir() and {file.name for file in folder.iterdir()} <= _OUR_FILES
    ):
        raise UserError(f"{folder} holds something other than a saved model. Choose a new folder.")
    with atomic_folder(folder.resolve()) as partial:
        # Defaults are written out, so that the model outlives a change to them.
        write_json(partial / _CARD, "model", card.model_dump(mode="json"))
        write_archive(partial / _WEIGHTS, "weights", {}, weights)


def model_files(folder: Path) -> list[Path]:
    return [folder / _CARD, folder / _WEIGHTS]


def read_card(folder: Path) -> ModelCard:
    with explained(str(folder / _CARD)):
        card = read_json(folder / _CARD, "model")
        kinds: dict[str, type[ModelCard]] = {"mask": MaskCard, "affinity": AffinityCard}
        return kinds.get(str(card.get("task")), FfnCard).model_validate(card)


def read_weights(folder: Path) -> Arrays:
    return read_archive(folder / _WEIGHTS, "weights")[1]


def weights_digest(weights: Arrays) -> str:
    return hashlib.sha256(b"".join(weights[name].tobytes() for name in sorted(weights))).hexdigest()
