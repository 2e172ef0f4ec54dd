"""The digest by which a prediction or segmentation of format version 1 knew its inputs."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ffnflow.artifacts.groups import CLASSES, PREDICTION, PROBABILITIES
from ffnflow.artifacts.models import weights_digest
from ffnflow.artifacts.provenance import digest
from ffnflow.artifacts.statistics import measure_channels
from ffnflow.artifacts.version_1 import array_version
from ffnflow.inference.method import Method
from ffnflow.inference.tiling import tiles_for
from ffnflow.settings.cards import Scale
from ffnflow.settings.segmentation import OF_AGGLOMERATION

_NEWER: Any = {"normalisation": {"grey", "voxel_sizes"}}


def digest_of(method: Method) -> str:
    if method.kind == PREDICTION:
        return digest(_of_prediction(method))
    return digest(_of_whole(method) if method.blocks.is_whole else _of_blocks(method))


def _scales(method: Method) -> Sequence[Scale]:
    """That format knew no fitting: a volume was measured in full, or took the model's scale."""
    image, learnt = method.image, method.card.normalisation
    if learnt.per_volume:
        return measure_channels(image.volume)
    given = image.source.model_dump(include={"mean", "stddev"}, exclude_none=True)
    return [learnt.scale.model_copy(update=given), *image.scales[1:]]


def _of_prediction(method: Method) -> dict[str, Any]:
    card, image, [scale] = method.card, method.image, _scales(method)
    shapes: dict[str, tuple[int, ...]] = {CLASSES: image.box.shape}
    if card.segmentation.probabilities:
        shapes[PROBABILITIES] = (*image.box.shape, card.model.classes)
    facts = card.model_dump(mode="json", exclude={"segmentation": True, **_NEWER})
    return {
        "model": [facts, weights_digest(method.weights)],
        "image": array_version(image.source.image),
        "scale": [scale.mean, scale.stddev],
        "settings": card.segmentation.changed(),
        "tile": tiles_for(card.model, card.segmentation, image.box)[1].size,
        "arrays": [shapes, image.placement],
    }


def _of_whole(method: Method) -> list[Any]:
    card, image, content = method.card, method.image, hashlib.sha256()
    image.volume.scales = _scales(method)
    for box in image.box.blocks((16, 1024, 1024)):
        content.update(image.volume.channels(box).tobytes())
    content.update(np.packbits(image.volume.excluded(image.box)).tobytes())
    unused = {"threshold"} if card.segmentation.merges else {"threshold", *OF_AGGLOMERATION}
    thresholds = [card.thresholds.changed()] if hasattr(card, "thresholds") else []
    rules = [card.model.changed(), *thresholds, card.segmentation.changed(unused)]
    place = str(image.box), str(image.box), image.voxel_size
    return [1, rules, place, weights_digest(method.weights), content.hexdigest()]


def _of_blocks(method: Method) -> list[Any]:
    source, blocks = method.image.source, method.blocks
    return [
        1,
        method.card.changed({"step": True, "segmentation": {"threshold", "tile"}, **_NEWER}),
        weights_digest(method.weights),
        source.changed({"name": True, "image": True, "exclude": {"path"}, "membrane": {"path"}}),
        [*map(array_version, source.references.values()), blocks.size, blocks.overlap],
    ]
