"""A new project's config: the split of its labels, and the steps that fit its time."""

import json
import math
import os
import tempfile
from contextlib import chdir
from dataclasses import dataclass, replace
from typing import Any

from ffnflow.artifacts.models import read_card
from ffnflow.artifacts.starter import STARTER, starter_folder
from ffnflow.errors import UserError
from ffnflow.geometry import Box, Vec3, VoxelSize
from ffnflow.planning.plan import Plan
from ffnflow.planning.runs import PlannedRun
from ffnflow.settings.base import explained
from ffnflow.settings.compact import CompactNetwork, cell_for
from ffnflow.settings.config import parse_config
from ffnflow.settings.runs import TaskName
from ffnflow.settings.volumes import VolumeRow
from ffnflow.sizing.labels import Labels, around_sections, split, split_sections, survey
from ffnflow.sizing.pace import Pace, cores, has_gpu, pace_here, pace_on_a_gpu
from ffnflow.sizing.widths import cell_for_labels
from ffnflow.stores.addresses import Address
from ffnflow.volumes.headers import read_header
from ffnflow.volumes.labelled import LabelledVolume
from ffnflow.volumes.references import split_options, split_reference
from ffnflow.volumes.sparsity import find_painting

_RUN_NAMES = {"affinity": "neurons", "ffn": "neurons", "mask": "classes"}
_LEAST_STEPS = 200
_MOST_WORKERS = 8  # a larger batch learns little more in a step
_GPU_BATCH = 4
_HELD_OUT_A_MINUTE, _LEAST_HELD_OUT = 300_000, 2_000_000  # voxels
_MOST_CLASSES = 255
_WIDE_CHANNELS, _EXAMPLES_TO_WIDEN, _CELLS_TO_WIDEN = (64, 96, 128), 40_000, 500_000


@dataclass(frozen=True)
class Wishes:
    image: str
    labels: str
    voxel_size: str | None
    task: TaskName
    minutes: float
    on_gpu: bool
    may_use_starter: bool


@dataclass(frozen=True)
class Starter:
    volumes: list[dict[str, Any]]
    name: str
    run: dict[str, Any]

    def planned(self) -> PlannedRun:
        config = parse_config({"volumes": self.volumes, "runs": {self.name: self.run}})
        with tempfile.TemporaryDirectory() as empty, chdir(empty):  # without anyone's results
            return Plan(config).runs[self.name]

    def with_keys(self, **keys: Any) -> "Starter":
        return replace(self, run=self.run | keys)

    def with_model(self, **keys: Any) -> "Starter":
        return self.with_keys(model=self.run.get("model", {}) | keys)

    def as_yaml(self) -> str:
        lines = ["# Boxes are z,y,x. `ffnflow check config.yaml` shows what a change would cost."]
        lines += ["volumes:", *(f"  - {_inline(row)}" for row in self.volumes)]
        lines += ["runs:", f"  {self.name}:"]
        lines += [f"    {key}: {_inline(value)}" for key, value in self.run.items()]
        return "\n".join(lines) + "\n"


def starter_for(wishes: Wishes) -> tuple[Starter, Pace]:
    files = {"image": _absolute(wishes.image), "labels": _absolute(wishes.labels)}
    if split_reference(wishes.labels)[0].suffix.lower() in (".swc", ".nml"):
        raise UserError(
            f"{wishes.labels} holds skeletons. Run `ffnflow init` without options, and give a "
            "training and a validation volume each a `box` and these `skeletons`."
        )
    with explained("ffnflow init"):
        row = VolumeRow.model_validate(
            {"name": "labelled", "role": "train", "voxel_size": wishes.voxel_size, **files}
        )
    header = read_header(row)
    if not header.voxel_size:
        raise UserError(f"{wishes.image} states no voxel size. Give --voxel-size Z,Y,X, in nm.")
    labelled = LabelledVolume(header.given.source())
    labelled.painting = find_painting(labelled)
    if labelled.painting.sections and wishes.task == "ffn":
        raise UserError(
            f"{wishes.labels} has single painted sections, and an FFN needs neurons in 3-D. "
            "Use --task affinity."
        )
    if labelled.painting.sections:
        labels = survey(labelled, around_sections(labelled, header.voxel_size), whole=True)
    else:
        labels = survey(labelled, labelled.label_box, whole=wishes.task == "mask")
    run = _run(wishes, labels)
    most_held_out = max(round(_HELD_OUT_A_MINUTE * wishes.minutes), _LEAST_HELD_OUT)
    if wishes.task == "mask":  # the others segment all of what they hold out
        most_held_out *= 5
    boxes = split_sections(labelled, labels.box, header.voxel_size, most_held_out)
    boxes = boxes or split(labelled, labels, header.voxel_size, most_held_out)

    def volume(name: str, role: str, box: Box) -> dict[str, Any]:
        size = {"voxel_size": row.voxel_size} if row.voxel_size else {}
        return {"name": name, "role": role, **files, "box": str(box.shift(header.offset)), **size}

    volumes = [*map(volume, ("learnt", "held_out"), ("train", "validation"), boxes)]
    starter = Starter(volumes, _RUN_NAMES[wishes.task], run)
    cell = cell_for_labels(labelled, boxes[0], header.voxel_size, wishes.task == "mask")
    if cell != cell_for(header.voxel_size):
        starter = starter.with_model(cell=list(map(min, cell, boxes[0].shape)))
    pace_of = pace_on_a_gpu if wishes.on_gpu else pace_here
    pace = pace_of(starter.planned())
    if _affords_width(starter, pace.steps_in(wishes.minutes), labels, cell):
        starter = starter.with_model(channels=list(_WIDE_CHANNELS))
        pace = pace_of(starter.planned())
    elif wishes.may_use_starter and _suits_starter(wishes.task, header.voxel_size, cell, boxes[0]):
        starter = starter.with_keys(init_from=STARTER)
    if (steps := pace.steps_in(wishes.minutes)) < _LEAST_STEPS:
        raise UserError(
            f"--minutes {wishes.minutes:g} is too short to learn anything here. Give at least "
            f"{math.ceil(pace.minutes(_LEAST_STEPS))}."
        )
    return starter.with_keys(steps=int(float(f"{steps:.2g}"))), pace


def _affords_width(starter: Starter, steps: int, labels: Labels, cell: Vec3) -> bool:
    """A wider network learns more from a step, and takes twice as long on a CPU."""
    examples = steps * starter.run.get("batch_size", 1) * starter.run.get("workers", 1)
    labelled_cells = labels.counts[0].sum() / math.prod(cell)
    return bool(examples >= _EXAMPLES_TO_WIDEN and labelled_cells >= _CELLS_TO_WIDEN)


def _suits_starter(task: TaskName, voxel_size: VoxelSize, cell: Vec3, learnt: Box) -> bool:
    """Training resamples nothing, so the voxels must make cells like the starter's."""
    if task != "affinity" or min(learnt.shape) == 1:
        return False
    model = read_card(starter_folder(voxel_size)).model
    assert isinstance(model, CompactNetwork)
    return model.cell == cell == cell_for(voxel_size)


def _run(wishes: Wishes, labels: Labels) -> dict[str, Any]:
    run: dict[str, Any] = {"task": wishes.task, "steps": _LEAST_STEPS}
    if wishes.on_gpu or has_gpu():
        run |= {"batch_size": _GPU_BATCH, "backend": {"loaders": _GPU_BATCH, "prefetch": 2}}
    else:
        run["workers"] = min(cores(), _MOST_WORKERS)
    if wishes.task == "ffn":
        run["model"] = {"network": "guided"}
    elif wishes.task == "mask":
        if labels.ids == {255}:
            raise UserError(f"{wishes.labels} holds 0 and 255. Save the mask as 0 and 1.")
        if min(labels.ids) < 0 or max(labels.ids) >= _MOST_CLASSES:
            raise UserError(
                f"--task mask needs classes from 0 to {_MOST_CLASSES - 1}, and {wishes.labels} has "
                f"{max(labels.ids, key=abs)}. Number the classes from 0, or use --task affinity "
                "for the ids of objects."
            )
        if max(labels.ids) > 1:
            run["model"] = {"num_classes": max(labels.ids) + 1}
    return run


def _absolute(reference: str) -> str:
    """The config lies in another folder than the one that the command is typed in."""
    (path, dataset), (plain, options) = split_reference(reference), split_options(reference)
    in_brackets = reference[len(plain) :]
    if table := options.table:
        before, after = in_brackets.rsplit(table, 1)
        in_brackets = before + os.path.abspath(os.path.expanduser(table)) + after
    if isinstance(path, Address):
        return plain + in_brackets
    return os.path.abspath(path) + (f":{dataset}" if dataset else "") + in_brackets


def _inline(value: Any) -> str:
    """JSON's strings and lists are also YAML's."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_inline(one)}" for key, one in value.items()) + "}"
    is_word = isinstance(value, str) and value.isidentifier()
    return value if is_word else json.dumps(value, ensure_ascii=False)
