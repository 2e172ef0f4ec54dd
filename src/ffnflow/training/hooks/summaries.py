"""TensorBoard scalars, slice images and histograms."""

import functools
from pathlib import Path

import numpy as np
import tensorflow as tf

from ffnflow.settings.training import RecordSettings
from ffnflow.training.hooks.base import Hook, View
from ffnflow.training.learner import Learner
from ffnflow.training.trainable import split


class Summaries(Hook):
    name = "summaries"

    def __init__(self, folder: Path, learner: Learner, records: RecordSettings) -> None:
        super().__init__(records.summary_steps, records.summary_seconds)
        self._folder, self._learner, self._histograms = folder, learner, records.histograms

    @functools.cached_property
    def _writer(self) -> tf.summary.SummaryWriter:
        """Opened on first use, so only by rank 0."""
        return tf.summary.create_file_writer(str(self._folder))

    def __call__(self, view: View) -> None:
        scalars = {
            # The names are those of the original trainer, so that saved dashboards still work.
            "pixel_loss": view.loss,
            "learning_rate": self._learner.rate(view.step - 1),
            "avg_time_per_step": view.seconds_per_step,
            "fovs_per_second": view.fovs_per_second,
            **{f"eval/{name}": value for name, value in view.scores.items()},
        }
        examples = view.stream.finished
        planes = examples[0].pictures if examples else {}
        with self._writer.as_default(step=view.step), tf.device("CPU"):
            for name, value in scalars.items():
                tf.summary.scalar(name, value)
            for plane in planes:
                panels = np.stack([np.hstack(list(one.pictures[plane])) for one in examples])
                panels = panels.reshape(*panels.shape[:3], -1)  # grey has a channel too
                tf.summary.image(f"final_{plane}", panels, max_outputs=len(panels))
            if self._histograms and view.update:
                variables = view.trainable.parts[view.update.part].variables
                gradients = split(view.update.gradient, variables)
                for variable, gradient in zip(variables, gradients, strict=True):
                    tf.summary.histogram(f"weights/{variable.path}", variable.value)
                    tf.summary.histogram(f"gradients/{variable.path}", gradient)
        self._writer.flush()
