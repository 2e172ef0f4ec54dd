"""Judges an FFN or a mask model on the centres that `choose_held_out` drew."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

from ffnflow.artifacts.checkpoints import MAIN_PART
from ffnflow.artifacts.documents import Arrays
from ffnflow.evaluation.held_out import Assessment
from ffnflow.geometry import add
from ffnflow.metrics.counts import Counts
from ffnflow.models import weights
from ffnflow.settings.cards import ModelCard
from ffnflow.settings.stages import MOST_PICTURES
from ffnflow.training import loop
from ffnflow.training.examples import Examples, Slots
from ffnflow.training.streams import Finished
from ffnflow.training.trainable import Trainable


def score_examples(trainable: Trainable, examples: Examples, batch_size: int) -> list[Finished]:
    with closing(trainable.stream(examples, Slots(batch_size), training=False)) as stream:
        loop.evaluate(trainable, stream)
        return sorted(stream.finished, key=lambda example: example.index)


class PatchScorer:
    def __init__(
        self, card: ModelCard, held_out: Mapping[str, Examples], trainable: Trainable, batch: int
    ) -> None:
        self._card, self._held_out = card, held_out
        self._trainable, self._batch_size = trainable, batch
        self.headline: Sequence[str] = trainable.headline
        self.roles: Sequence[str] = list(held_out)

    def assess(self, role: str, arrays: Arrays, chosen: Assessment | None) -> Assessment:
        trainable, examples = self._trainable, self._held_out[role]
        weights.assign(trainable.parts[MAIN_PART].network.weights, arrays, "The checkpoint")
        finished = score_examples(trainable, examples, self._batch_size)
        result, pictures = _describe(trainable, examples, finished)
        return Assessment(trainable.merit(result["scores"]), result, pictures)

    def finish(self, arrays: Arrays, chosen: Assessment | None) -> ModelCard:
        return self._card


def _pooled(trainable: Trainable, finished: Iterable[Finished]) -> dict[str, Any]:
    counts = sum((example.counts for example in finished), Counts())
    return {"scores": trainable.scores(counts), "counts": counts}


def _describe(
    trainable: Trainable, examples: Examples, finished: Sequence[Finished]
) -> tuple[dict[str, Any], Arrays]:
    """The scores of a role, of each volume and of each patch; pictures of the best and worst."""

    def merit(example: Finished) -> tuple[float, ...]:
        return trainable.merit(trainable.scores(example.counts))

    by_volume, patches = defaultdict(list), []
    ranked = sorted(finished, key=merit, reverse=True)
    for example in ranked:
        volume, center = examples.locate(example.index)
        by_volume[volume.source.name].append(example)
        if example.pictures:  # a tile of plain background has nothing to show
            place = {"volume": volume.source.name, "center": add(center, volume.offset)}
            patches.append({**place, **_pooled(trainable, [example])})
    ranked = [example for example in ranked if example.pictures]
    pictures = {
        f"patches/{rank}": example.pictures["xy"]
        for rank, example in enumerate(ranked)
        if rank < MOST_PICTURES or rank >= len(ranked) - MOST_PICTURES
    }
    volumes = {name: _pooled(trainable, members) for name, members in sorted(by_volume.items())}
    return {**_pooled(trainable, finished), "volumes": volumes, "patches": patches}, pictures
