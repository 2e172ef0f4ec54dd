"""Judges an FFN or a mask model on the centres that `choose_held_out` drew."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

from ffnflow.geometry import add
from ffnflow.io.checkpoints import MAIN_PART
from ffnflow.io.documents import Arrays
from ffnflow.io.models import ModelCard
from ffnflow.metrics.counts import Counts
from ffnflow.models import weights
from ffnflow.settings.stages import MOST_PICTURES
from ffnflow.stages.held_out import Assessment
from ffnflow.training import loop
from ffnflow.training.examples import Examples, Slots
from ffnflow.training.task import Finished, Task


def score_examples(task: Task, examples: Examples, batch_size: int) -> list[Finished]:
    with closing(task.stream(examples, Slots(batch_size), training=False)) as stream:
        loop.evaluate(task, stream)
        return sorted(stream.finished, key=lambda example: example.index)


class PatchScorer:
    def __init__(
        self, card: ModelCard, held_out: Mapping[str, Examples], task: Task, batch_size: int
    ) -> None:
        self._card, self._held_out, self._task, self._batch_size = card, held_out, task, batch_size
        self.headline: Sequence[str] = task.headline

    def assess(self, role: str, arrays: Arrays, chosen: Assessment | None) -> Assessment:
        task, examples = self._task, self._held_out[role]
        weights.assign(task.parts[MAIN_PART].network.weights, arrays, "The checkpoint")
        result, pictures = _describe(
            task, examples, score_examples(task, examples, self._batch_size)
        )
        return Assessment(task.merit(result["scores"]), result, pictures)

    def finish(self, arrays: Arrays, chosen: Assessment | None) -> ModelCard:
        return self._card


def _pooled(task: Task, finished: Iterable[Finished]) -> dict[str, Any]:
    counts = sum((example.counts for example in finished), Counts())
    return {"scores": task.scores(counts), "counts": counts}


def _describe(
    task: Task, examples: Examples, finished: Sequence[Finished]
) -> tuple[dict[str, Any], Arrays]:
    """The scores of a role, of each volume and of each patch; pictures of the best and worst."""
    by_volume, patches = defaultdict(list), []
    ranked = sorted(finished, key=lambda one: task.merit(task.scores(one.counts)), reverse=True)
    for example in ranked:
        volume, center = examples.locate(example.index)
        by_volume[volume.source.name].append(example)
        if example.pictures:  # a tile of plain background has nothing to show
            place = {"volume": volume.source.name, "center": add(center, volume.offset)}
            patches.append({**place, **_pooled(task, [example])})
    ranked = [example for example in ranked if example.pictures]
    pictures = {
        f"patches/{rank}": example.pictures["xy"]
        for rank, example in enumerate(ranked)
        if rank < MOST_PICTURES or rank >= len(ranked) - MOST_PICTURES
    }
    volumes = {name: _pooled(task, members) for name, members in sorted(by_volume.items())}
    return {**_pooled(task, finished), "volumes": volumes, "patches": patches}, pictures
