"""Volumes whose `membrane` or `exclude` is a mask run's prediction."""

import graphlib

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


def check_meaning_of_labels(name: str, config: Config) -> None:
    """Labels serve as classes and as objects only if the runs' `sampling.volumes` ask for that."""
    run = config.runs[name]
    if not run.labels_are_classes or run.sampling.volumes:
        return
    for other, theirs in config.runs.items():
        shared = sorted(_labels_read(name, config) & _labels_read(other, config))
        if shared and not theirs.labels_are_classes:
            raise UserError(
                f"runs.{name}.sampling.volumes: the labels of {shared[0]!r} would be classes to "
                f"this run, and objects to run {other!r}. List the volumes whose labels are "
                "classes here. To use a volume in both ways, list it in both runs."
            )


def _labels_read(name: str, config: Config) -> set[str]:
    rows = [row for row in config.volumes_of(name) if row.labels]
    return {row.name for row in rows if config.runs[name].steps or row.role != "train"}
