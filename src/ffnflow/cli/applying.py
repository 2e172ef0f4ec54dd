"""The commands that apply a saved model to an image: predict and segment."""

import argparse
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ffnflow import layout
from ffnflow.artifacts.groups import PREDICTION, SEGMENTATION, Format
from ffnflow.artifacts.models import check_trusted, read_card
from ffnflow.artifacts.output import OtherResult
from ffnflow.artifacts.segmentations import blocks_of
from ffnflow.cli.parser import given
from ffnflow.errors import UserError
from ffnflow.geometry import show
from ffnflow.inference.driver import Driver
from ffnflow.inference.method import Method
from ffnflow.inference.pilot import pilot
from ffnflow.runtime.machine import Machine
from ffnflow.settings.base import explained
from ffnflow.settings.cards import ModelCard
from ffnflow.settings.segmentation import BlockSettings, SegmentationSettings
from ffnflow.settings.volumes import VolumeSource
from ffnflow.stages.apply_model import method_of
from ffnflow.tasks.lookup import task_named

_OF_AN_IMAGE = ("box", "mean", "stddev", "voxel_size", "exclude", "membrane")
_OF_A_MODEL = SegmentationSettings.model_fields.keys() - BlockSettings.model_fields.keys()


def predict(arguments: argparse.Namespace) -> None:
    has_options = arguments.overwrite or given(arguments, ["network", *_OF_AN_IMAGE, *_OF_A_MODEL])
    if len(arguments.paths) <= 1 and not has_options:
        from ffnflow.cli.by_hand import run_stage

        arguments.config = Path(*arguments.paths or [layout.shipped("config/config.yaml")])
        run_stage(arguments)
    elif len(arguments.paths) == 3 and not arguments.run:
        _apply(_method(arguments, PREDICTION, None), arguments)
    else:
        raise UserError("Give `CONFIG [--run RUN]`, or `MODEL IMAGE OUT` with the other options.")


def segment(arguments: argparse.Namespace) -> None:
    with explained("segment"):
        blocks = BlockSettings(**given(arguments, BlockSettings.model_fields))
    in_blocks, machine = blocks.block or arguments.pilot, Machine.here(arguments.comm)
    if blocks.changed() and not in_blocks:
        raise UserError("--overlap and --batch-size need --block, such as --block 256.")
    method = _method(arguments, SEGMENTATION, blocks if in_blocks else None)
    if not in_blocks and (stored := blocks_of(_output(arguments))):
        as_before = replace(method, blocks=method.image.blocks(stored))
        earlier = Driver(as_before, _output(arguments), machine).output
        if not arguments.overwrite or earlier.holds_result():
            method = as_before
    if machine.comm.size > 1 and (arguments.pilot or method.blocks.is_whole):
        raise UserError("Ranks share the blocks of a whole run. Add --block, or leave out mpiexec.")
    _check_memory(method)
    if arguments.pilot:
        machine.listen_for_stop()
        print(pilot(method, _output(arguments), machine))
    else:
        _apply(method, arguments, blocks.batch_size)


def _output(arguments: argparse.Namespace) -> Path:
    return Path(arguments.paths[2]).expanduser()


def _apply(method: Method, arguments: argparse.Namespace, batch_size: int | None = None) -> None:
    machine, path = Machine.here(arguments.comm), _output(arguments)
    other_result: OtherResult = "overwrite" if arguments.overwrite else "refuse"
    driver = Driver(method, path, machine, other_result, batch_size=batch_size)
    driver.output.inputs = [*driver.output.inputs, Path(arguments.paths[0]).expanduser()]
    machine.listen_for_stop()
    driver.run()
    driver.announce()


def _method(arguments: argparse.Namespace, kind: Format, blocks: BlockSettings | None) -> Method:
    card = read_card(model := Path(arguments.paths[0]).expanduser())
    if task_named(card.task).method().kind != kind:
        other = "segment" if kind == PREDICTION else "predict"
        raise UserError(
            f"{model} is a model of the task {card.task}, which `ffnflow {other}` applies."
        )
    check_trusted(model, card, arguments.network, "--network")
    with explained(arguments.command):
        image = {"image": arguments.paths[1], **given(arguments, _OF_AN_IMAGE)}
        source = VolumeSource(name="image", **image)
        card = _changed(card, given(arguments, _OF_A_MODEL))
    return method_of(model, card, source, blocks)


def _changed(card: ModelCard, changes: dict[str, Any]) -> ModelCard:
    kind = type(card.segmentation)
    if foreign := sorted(changes.keys() - kind.model_fields.keys()):
        raise UserError(f"--{foreign[0].replace('_', '-')} is not for {card.task} models.")
    settings = kind(**card.segmentation.model_dump() | changes)
    card = card.model_copy(update={"segmentation": settings})
    if problem := next(card.problems(), None):
        raise UserError(problem)
    if "threshold" in changes and not getattr(settings, "merges", True):
        raise UserError("An FFN's --threshold decides what merges, so it needs --agglomerate.")
    return card


def _check_memory(method: Method) -> None:
    needed = max(task_named(method.card.task).bytes_to_apply(method.card, method.blocks, 1))
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        cure = "Use --block 256." if method.blocks.is_whole else "Choose a smaller --block."
        raise UserError(
            f"Segmenting {show(method.blocks.largest.shape)} voxels at once takes about "
            f"{needed / 1e9:,.0f} GB, and this machine has {memory / 1e9:,.0f}. {cure}"
        )
