"""Volumes whose `membrane` or `exclude` is a mask run's prediction."""

import graphlib
from collections.abc import Iterator

from ffnflow import layout
from ffnflow.artifacts.groups import CLASSES, PROBABILITIES
from ffnflow.errors import UserError
from ffnflow.settings.config import Config
from ffnflow.settings.volumes import VolumeRow


def check_order(config: Config) -> None:
    needs: dict[str, list[str]] = {}
    for name, run in config.runs.items():
        needs[name] = [run.init_from] if run.init_from else []
        for row in config.volumes_of(name):
            needs[name] += [other for other, _ in config.links(row).values()]
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        raise UserError(
            f"The runs wait for each other in a circle: {' → '.join(error.args[1])}. Check "
            "init_from, and keep volumes that name a run's prediction out of its sampling.volumes."
        ) from None


def with_prediction_paths(row: VolumeRow, config: Config) -> VolumeRow:
    """Replace each `runs.<run>` by the array that the workflow will write."""
    for key, (name, chosen) in config.links(row).items():
        where = f"Volume {row.name!r}: {key}"
        if not (classes := config.class_count(name)):
            raise UserError(f"{where} names the run {name!r}, but only a mask run can supply it.")
        if chosen is not None and chosen >= classes:
            raise UserError(f"{where} names class {chosen}, but {name!r} has 0 to {classes - 1}.")
        group = layout.prediction(f"{name}/{row.name}")
        change: dict[str, object] = {"path": f"{group}:{CLASSES}"}
        if key == "membrane":
            change = {"path": f"{group}:{PROBABILITIES}[{1 if chosen is None else chosen}]"}
        elif chosen is not None:
            change["ids"] = (chosen,)
        row = row.model_copy(update={key: getattr(row, key).model_copy(update=change)})
    return row


def warnings_about_sharing(config: Config) -> Iterator[str]:
    readers: dict[tuple[str, bool], str] = {}
    for name, run in config.runs.items():
        readers |= {(row.name, run.labels_are_classes): name for row in config.volumes_of(name)}
    if both := [volume for volume, as_classes in readers if (volume, not as_classes) in readers]:
        yield (
            f"The labels of {both[0]!r} are classes to run {readers[both[0], True]!r} and objects "
            f"to run {readers[both[0], False]!r}. If that is not meant, give the first a "
            "sampling.volumes."
        )
