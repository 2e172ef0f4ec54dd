"""A run's held-out examples, and what judging its weights on them yields."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ffnflow import layout
from ffnflow.geometry import vec3
from ffnflow.io.documents import Arrays, read_json
from ffnflow.io.models import ModelCard, Normalisation
from ffnflow.io.statistics import VolumeStatistics
from ffnflow.training.examples import Examples


@dataclass(frozen=True)
class Assessment:
    merit: tuple[float, ...]  # orders checkpoints; higher is better
    result: dict[str, Any]  # `scores` and `counts`, and the same for its `volumes` and `patches`
    pictures: Arrays  # by the patch's place in that list, which has the best first


class Scorer(Protocol):
    headline: Sequence[str]  # the scores for the log

    def assess(self, role: str, arrays: Arrays, chosen: Assessment | None) -> Assessment:
        """`chosen` is that of the same weights on validation, whose choices then hold."""

    def finish(self, arrays: Arrays, chosen: Assessment | None) -> ModelCard:
        """The card to save with these weights."""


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
