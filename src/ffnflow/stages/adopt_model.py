"""Makes an existing model stand for the training of a run that only evaluates."""

from pathlib import Path

from ffnflow.artifacts.atomic import write_text
from ffnflow.artifacts.checkpoints import Checkpoints, checkpoint_of
from ffnflow.artifacts.models import read_card, read_weights
from ffnflow.artifacts.training import Training
from ffnflow.runtime.machine import Machine
from ffnflow.settings.jobs import AdoptJob


def adopt_model(job: AdoptJob, machine: Machine) -> list[Path]:
    assert job.initial_model
    files, card, weights = job.files, read_card(job.initial_model), read_weights(job.initial_model)
    folder = files.checkpoints / "adopted"
    Checkpoints(folder).save(*checkpoint_of(weights))
    write_text(files.curve, "")
    Training(
        run=job.run,
        folder=folder,
        steps=0,
        seconds=0,
        fovs=0,
        parameters=sum(array.size for array in weights.values()),
        backend="single",
        device="none",
        labelled_voxels=0,
        voxel_size=card.voxel_size,
        normalisation=card.normalisation,
    ).write(files.training)
    return [folder]
