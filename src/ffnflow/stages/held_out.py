"""Scoring a task's current weights on the centres that `choose_held_out` drew."""

from contextlib import closing
from pathlib import Path

from ffnflow import layout
from ffnflow.geometry import vec3
from ffnflow.io.documents import read_json
from ffnflow.io.models import Normalisation
from ffnflow.io.statistics import VolumeStatistics
from ffnflow.training import loop
from ffnflow.training.examples import Examples, Slots
from ffnflow.training.task import Finished, Task


def read_held_out(path: Path, normalisation: Normalisation, membrane: bool) -> dict[str, Examples]:
    """By role."""
    roles = read_json(path, "held-out centres")
    count = len({name for records in roles.values() for name, _ in records})
    examples = {}
    for role, records in roles.items():
        volumes = {
            name: VolumeStatistics.read(layout.statistics(name))
            .seen_by(normalisation, membrane)
            .open(count)
            for name in sorted({name for name, _ in records})
        }
        examples[role] = Examples(volumes, [(name, vec3(center)) for name, center in records])
    return examples


def score_examples(task: Task, examples: Examples, batch_size: int) -> list[Finished]:
    with closing(task.stream(examples, Slots(batch_size), training=False)) as stream:
        loop.evaluate(task, stream)
        return sorted(stream.finished, key=lambda example: example.index)
