"""Makes an existing model stand for the training of a run that only evaluates."""

from ffnflow import layout
from ffnflow.artifacts.atomic import write_text
from ffnflow.artifacts.checkpoints import Checkpoints, checkpoint_of
from ffnflow.artifacts.models import read_card, read_weights
from ffnflow.artifacts.training import Training
from ffnflow.settings.jobs import AdoptJob
from ffnflow.stages.runner import Machine


def adopt_model(job: AdoptJob, machine: Machine) -> None:
    files, card, weights = layout.RunFiles(job.label), read_card(job.model), read_weights(job.model)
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
