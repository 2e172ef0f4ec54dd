"""A saved model: a folder with `model.json` and `weights.npz`. Neither holds code or pickles."""

from pathlib import Path
from typing import Literal

from ffnflow.errors import UserError
from ffnflow.geometry import VoxelSize
from ffnflow.io.atomic import atomic_folder
from ffnflow.io.documents import Arrays, read_archive, read_json, write_archive, write_json
from ffnflow.settings.base import Settings, explained
from ffnflow.settings.ffn import Thresholds
from ffnflow.settings.networks import AnyNetwork

_CARD, _WEIGHTS = "model.json", "weights.npz"
_OUR_FILES = {_CARD, _WEIGHTS, ".snakemake_timestamp"}


class Normalisation(Settings):
    mean: float
    stddev: float
    per_volume: bool  # each volume was scaled by its own statistics; these are their averages


class ModelCard(Settings):
    task: Literal["ffn"]
    model: AnyNetwork
    thresholds: Thresholds
    voxel_size: VoxelSize | None
    normalisation: Normalisation
    step: int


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
        return ModelCard.model_validate(read_json(folder / _CARD, "model"))


def read_weights(folder: Path) -> Arrays:
    return read_archive(folder / _WEIGHTS, "weights")[1]
