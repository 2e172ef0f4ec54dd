"""A run's held-out examples, and what judging its weights on them yields."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ffnflow import layout
from ffnflow.artifacts.documents import Arrays, read_json
from ffnflow.artifacts.statistics import VolumeStatistics
from ffnflow.geometry import vec3
from ffnflow.settings.cards import ModelCard, Normalisation
from ffnflow.training.examples import Examples
from ffnflow.volumes.normalised import NormalisedVolume


@dataclass(frozen=True)
class Assessment:
    merit: tuple[float, ...]  # orders checkpoints; higher is better
    result: dict[str, Any]  # `scores` and `counts`, and the same for each of its `volumes`
    pictures: Arrays  # by a list in the result and a place in that, such as "patches/0"


class Scorer(Protocol):
    headline: Sequence[str]  # the scores for the log
    roles: Sequence[str]  # that it can score

    def assess(self, role: str, arrays: Arrays, chosen: Assessment | None) -> Assessment:
        """Score weights on a role. The choices of `chosen`, their result on validation, hold."""

    def finish(self, arrays: Arrays, chosen: Assessment | None) -> ModelCard:
        """The card to save with these weights."""


def open_held_out(
    name: str, normalisation: Normalisation, membrane: bool, volumes_open: int
) -> NormalisedVolume:
    statistics = VolumeStatistics.read(layout.statistics(name))
    return statistics.seen_by(normalisation, membrane).open(volumes_open)


def read_held_out(path: Path, normalisation: Normalisation, membrane: bool) -> dict[str, Examples]:
    """The held-out examples, by role."""
    roles = read_json(path, "held-out centres")
    count = len({name for records in roles.values() for name, _ in records})
    examples = {}
    for role, records in roles.items():
        names = sorted({name for name, _ in records})
        volumes = {name: open_held_out(name, normalisation, membrane, count) for name in names}
        examples[role] = Examples(volumes, [(name, vec3(center)) for name, center in records])
    return examples


class BothScorers:
    """Judges a run by its segmentations, and adds patch scores where there are labels."""

    def __init__(self, segments: Scorer, patches: Scorer) -> None:
        self._segments, self._patches, self.roles = segments, patches, segments.roles
        self.headline: Sequence[str] = (*patches.headline, *segments.headline)

    def assess(self, role: str, arrays: Arrays, chosen: Assessment | None) -> Assessment:
        whole = self._segments.assess(role, arrays, chosen)
        if role not in self._patches.roles:
            return whole
        local = self._patches.assess(role, arrays, chosen)
        result = _merged(local.result, whole.result)
        return Assessment(whole.merit + local.merit, result, whole.pictures | local.pictures)

    def finish(self, arrays: Arrays, chosen: Assessment | None) -> ModelCard:
        return self._segments.finish(arrays, chosen)


def _merged(a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
    """Join two results, which share only sections and no figure."""
    return a | {key: _merged(a[key], value) if key in a else value for key, value in b.items()}
