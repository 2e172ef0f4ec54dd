"""The commands that take models and volumes: predict, segment, score, export and view."""

import argparse
import json
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Any

from ffnflow.cli.commands import run_stage
from ffnflow.errors import UserError
from ffnflow.runtime.comm import Comm
from ffnflow.settings.base import explained
from ffnflow.settings.exports import ExportSettings
from ffnflow.settings.segmentation import BlockSettings, PredictionSettings, SegmentationSettings
from ffnflow.settings.volumes import SkeletonSource, VolumeSource
from ffnflow.stages.runner import Machine, import_tensorflow, share_of_cores, was_given_gpu
from ffnflow.volumes.references import split_reference
from ffnflow.volumes.skeletons import is_skeleton_path

UNSEGMENTED = {
    "fill": "take the nearest segment",
    "exclude": "are left out",
    "segment": "count as one segment",
}
_OF_AN_IMAGE = ("box", "mean", "stddev", "voxel_size")


def _given(arguments: argparse.Namespace, *keys: str) -> dict[str, Any]:
    return {key: value for key in keys if (value := getattr(arguments, key)) is not None}


def _model_image_output(
    arguments: argparse.Namespace, *keys: str
) -> tuple[Path, VolumeSource, Path]:
    model, image, output = arguments.paths
    with explained(arguments.command):
        source = VolumeSource(name="image", image=image, **_given(arguments, *_OF_AN_IMAGE, *keys))
    return Path(model).expanduser(), source, Path(output).expanduser().absolute()


def predict(arguments: argparse.Namespace, comm: Comm) -> None:
    of_tiles = _given(arguments, "tile", "context", "probabilities", "blank_variance")
    if len(arguments.paths) <= 1 and not (of_tiles or _given(arguments, "network", *_OF_AN_IMAGE)):
        config = Path(*arguments.paths) if arguments.paths else None
        return run_stage("predict", config, arguments.run, False, comm)
    if len(arguments.paths) != 3 or arguments.run:
        raise UserError("Give `CONFIG [--run RUN]`, or `MODEL IMAGE OUT` with the other options.")
    paths = _model_image_output(arguments)
    with explained("predict"):
        settings = PredictionSettings(**of_tiles)
    machine = Machine(comm, share_of_cores(comm), was_given_gpu())
    machine.listen_for_stop()
    import_tensorflow()
    from ffnflow.stages.predict_volume import predict

    return predict(*paths, settings, arguments.network, machine)


def segment(arguments: argparse.Namespace, comm: Comm) -> None:
    with explained("segment"):
        blocks = BlockSettings(**_given(arguments, *BlockSettings.model_fields))
    in_blocks = blocks.block or arguments.pilot
    if comm.size > 1 and (arguments.pilot or not in_blocks):
        raise UserError("Ranks share the blocks of a whole run. Add --block, or leave out mpiexec.")
    if blocks.changed() and not in_blocks:
        raise UserError("--overlap and --batch-size need --block, such as --block 256.")
    paths = _model_image_output(arguments, "exclude", "membrane")
    keys = SegmentationSettings.model_fields.keys() - BlockSettings.model_fields.keys()
    changes = _given(arguments, *keys & vars(arguments).keys())
    machine = Machine(comm, share_of_cores(comm), was_given_gpu())
    if in_blocks:
        machine.listen_for_stop()
    import_tensorflow()
    from ffnflow.stages.segmenting import segment, segment_in_blocks

    if in_blocks:
        segment_in_blocks(*paths, changes, arguments.network, machine, blocks, arguments.pilot)
    else:
        segment(*paths, changes, arguments.network, machine)


def score(arguments: argparse.Namespace) -> None:
    from ffnflow.evaluation.score import score, score_skeletons

    if is_skeleton_path(Path(arguments.truth).expanduser()):
        source = SkeletonSource(path=arguments.truth, unit=arguments.unit)
        scores, treatment = score_skeletons(source, arguments.segmentation), "omit"
        remark = "An edge with an unsegmented end is omitted."
    else:
        treatment = arguments.unsegmented
        scores = score(arguments.truth, arguments.segmentation, treatment)
        remark = f"Unsegmented voxels ({1 - scores['coverage']:.2%}) {UNSEGMENTED[treatment]}."
    if arguments.json:
        print(json.dumps({**scores, "unsegmented": treatment}))
        return
    for key, value in scores.items():
        print(f"{key:24}{value:.{4 * isinstance(value, float)}f}")
    print(remark)


def export(arguments: argparse.Namespace, comm: Comm) -> None:
    from ffnflow.export.exporting import export

    with explained("export"):
        settings = ExportSettings(**_given(arguments, *ExportSettings.model_fields))
    machine = Machine(comm, share_of_cores(comm))
    if settings.format != "webknossos":  # which has no blocks to finish
        machine.listen_for_stop()
    export(arguments.volume, arguments.output.expanduser().absolute(), settings, machine)


def view(arguments: argparse.Namespace) -> None:
    from ffnflow.export.viewer import serving

    layers = {"truth": arguments.truth} if arguments.truth else {}
    for number, reference in enumerate(arguments.segmentations, 1):
        name = split_reference(reference)[0].stem
        layers[f"{name} {number}" if name in (*layers, "image") else name] = reference
    with explained("view"):
        image = VolumeSource(name="image", image=arguments.image, voxel_size=arguments.voxel_size)
    with (
        serving(image.image, layers, arguments.port, image.voxel_size) as address,
        suppress(KeyboardInterrupt),
    ):
        print(f"Open {address}\nCtrl-C ends it.", flush=True)
        if arguments.browser:
            webbrowser.open(address)
        threading.Event().wait()
