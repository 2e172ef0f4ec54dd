"""The task that a run's settings describe."""

from pathlib import Path

import keras

from ffnflow.settings.runs import Run
from ffnflow.tasks.affinity.hooks import affinity_hooks
from ffnflow.tasks.affinity.trainable import AffinityTrainable
from ffnflow.tasks.ffn.adversarial import AdversarialTrainable
from ffnflow.tasks.ffn.trainable import FfnTrainable
from ffnflow.tasks.mask.trainable import MaskTrainable
from ffnflow.training.hooks.base import Hook
from ffnflow.training.trainable import Trainable


def create_task(run: Run, seed: int = 0) -> Trainable:
    keras.backend.clear_session(free_memory=False)  # so that unnamed layers get the same names
    keras.utils.set_random_seed(seed % 2**32)  # Keras draws first weights from a global generator
    if run.task == "mask":
        return MaskTrainable(run)
    if run.task == "affinity":
        return AffinityTrainable(run)
    return AdversarialTrainable(run, seed) if run.loss.adversary else FfnTrainable(run)


def create_scoring_task(run: Run) -> Trainable:
    """An FFN is scored as it segments: in float32, where nothing overflows."""
    if run.task == "ffn":
        optimizer = run.optimizer.model_copy(update={"precision": "float32"})
        run = run.model_copy(update={"optimizer": optimizer})
    return create_task(run)


def task_hooks(run: Run, folder: Path) -> list[Hook]:
    return affinity_hooks(run, folder) if run.task == "affinity" else []
