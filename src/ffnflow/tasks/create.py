"""The task that a run's settings describe."""

import keras

from ffnflow.settings.ffn import FfnRun
from ffnflow.tasks.ffn.adversarial import AdversarialTask
from ffnflow.tasks.ffn.task import FfnTask
from ffnflow.training.task import Task


def create_task(run: FfnRun, seed: int = 0) -> Task:
    keras.backend.clear_session(free_memory=False)  # so that unnamed layers get the same names
    keras.utils.set_random_seed(seed % 2**32)  # Keras draws first weights from a global generator
    return AdversarialTask(run, seed) if run.loss.adversary else FfnTask(run)
