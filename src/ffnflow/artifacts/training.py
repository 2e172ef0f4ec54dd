"""`training.json`: what a finished training tells the stages after it."""

from pathlib import Path

from ffnflow.artifacts.documents import read_json, write_json
from ffnflow.geometry import VoxelSize
from ffnflow.settings.base import Settings
from ffnflow.settings.cards import Normalisation
from ffnflow.settings.runs import AnyRun


class Training(Settings):
    run: AnyRun
    folder: Path  # of the checkpoints
    steps: int  # done
    seconds: float
    fovs: int
    parameters: int
    backend: str
    device: str
    labelled_voxels: int
    voxel_size: VoxelSize | None
    normalisation: Normalisation

    def write(self, path: Path) -> None:
        write_json(path, "training", self.model_dump(mode="json"))

    @staticmethod
    def read(path: Path) -> "Training":
        return Training(**read_json(path, "training"))
