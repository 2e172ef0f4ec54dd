"""The commands and their options."""

import argparse
from pathlib import Path

import ffnflow
from ffnflow.cli import applying, commands
from ffnflow.settings.exports import FORMATS

_CONFIG_HELP = "a YAML config (default: the embedded example)"
_PATHS_HELP = "IMAGE is path:dataset. OUT is a Zarr folder, or an .h5 file"


def _add_image_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--box", metavar="Z0:Z1,Y0:Y1,X0:X1", help="only this part of the image")
    add("--tile", metavar="Z,Y,X", help="what is predicted at a time")
    add("--context", metavar="Z,Y,X", help="read around a tile; too little leaves seams")
    add("--mean", help="of the image (default: the model's)")
    add("--stddev")
    add("--voxel-size", metavar="Z,Y,X", help="in nm (default: the image's attribute)")
    add("--network", metavar="MODULE:FUNCTION", help="allow the model to import this")


def _add_predict_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", help=_PATHS_HELP)
    add("--run", help="with CONFIG: only this run")
    add("--probabilities", action="store_const", const=True, help="write these too")
    add("--blank-variance", metavar="V", help="tiles with at most this variance become class 0")
    _add_image_options(parser)


def _add_segment_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs=3, metavar="MODEL IMAGE OUT", help=_PATHS_HELP)
    add("--threshold", help="default: the model's. On an earlier OUT, a new one runs no network")
    add("--exclude", metavar="VOLUME", help="its non-zero voxels get no segment")
    add("--method", help="for affinities: watershed or mutex (default: the model's)")
    _add_image_options(parser)
    add = parser.add_argument_group("Large volumes").add_argument
    add("--block", metavar="Z,Y,X", help="in stitched blocks, which the ranks of mpiexec share")
    add("--overlap", metavar="Z,Y,X", help="segmented around each block")
    add("--batch-size", metavar="BLOCKS", help="that an FFN advances at once (default: 4 on a GPU)")
    add("--pilot", action="store_true", help="try one block, and print what all will cost")
    add = parser.add_argument_group("FFNs", "The defaults are the model's.").add_argument
    add("--membrane", metavar="VOLUME", help="for a model that reads a membrane map")
    add("--seeds", help="3d or per_section")
    add("--move-threshold", metavar="P", help="the FOV moves to where the canvas reaches this")
    add("--segment-threshold", metavar="P", help="an object is where it reaches this")
    add("--min-segment-size", metavar="VOXELS")
    add("--regrow-radius", metavar="Z,Y,X", help="of the box that --agglomerate grows in")
    for flag, meaning in (
        ("--pad", "mirror the image, to reach its borders"),
        ("--split-bias", "keep a voxel that fell below 0.5 from rising"),
        ("--consensus", "segment again in reverse order, and intersect"),
        ("--agglomerate", "merge neighbours that grow into each other"),
    ):
        add(flag, action=argparse.BooleanOptionalAction, help=meaning)


def _add_score_options(parser: argparse.ArgumentParser) -> None:
    add, treatments = parser.add_argument, applying.UNSEGMENTED
    add(
        "truth",
        metavar="TRUTH",
        help="path:dataset, whose 0 is not scored; or SWC or NML skeletons",
    )
    add("segmentation", metavar="SEGMENTATION")
    meanings = "; ".join(f"{name}: {meaning}" for name, meaning in treatments.items())
    add("--unsegmented", choices=treatments, default="fill", help=f"voxels of 0. {meanings}")
    add("--unit", choices=("nm", "um", "voxel"), help="of the skeletons' positions")
    add("--json", action="store_true", help="print the scores as JSON")


def _add_export_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("volume", metavar="VOLUME", help="a segmentation, or any image or labels")
    add("output", metavar="OUT", type=Path, help="the folder to write")
    add("--format", choices=FORMATS, help="default: ome-zarr. webknossos is an agglomerate file")
    add("--threshold", help="default: the segmentation's own")
    add("--meshes", nargs="*", metavar="ID", help="for precomputed: of these segments, or of all")
    add("--kind", choices=("image", "labels"), help="default: labels for integers of over 16 bits")
    add("--voxel-size", metavar="Z,Y,X", help="in nm (default: the volume's own)")


def _add_view_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("image", metavar="IMAGE")
    add("segmentations", nargs="*", metavar="SEGMENTATION", help="or an export of one")
    add("--truth", metavar="LABELS")
    add("--voxel-size", metavar="Z,Y,X", help="of the image, in nm (default: its own)")
    add("--port", type=int, default=0, help="on 127.0.0.1 (default: any free one)")
    add("--no-browser", dest="browser", action="store_false", help="only print the address")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "ffnflow", description="Train and evaluate networks for connectomics.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"ffnflow {ffnflow.__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, **options: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            allow_abbrev=False,
            **options,  # type: ignore[arg-type]
        )

    init = command("init", "Write a starter project, with the SLURM profile.")
    init.add_argument("folder", metavar="DIR", type=Path)
    check = command("check", "List every problem of a config and its data, and what it will take.")
    check.add_argument("config", nargs="?", type=Path, metavar="CONFIG", help=_CONFIG_HELP)
    inspect = command("inspect", "Show what a volume, coordinate file or model holds.")
    inspect.add_argument("file", metavar="FILE")
    doctor = command("doctor", "Try TensorFlow, GPUs, MPI and Horovod.")
    doctor.add_argument("--profile", type=Path, help="in a small job of this folder, such as slurm")
    command("add-horovod", "Build Horovod into this environment.")

    run = command(
        "run",
        "Run the workflow. Other options and targets go to Snakemake.",
        usage="ffnflow run [CONFIG] [--restart RUN] [Snakemake's options and targets]",
        epilog=f"CONFIG comes first, and is {_CONFIG_HELP}.",
    )
    run.add_argument(
        "--restart",
        action="append",
        default=[],
        metavar="RUN",
        help="set this run's checkpoints aside, and train it from the start",
    )

    for name, stage in commands.STAGES.items():
        if name == "predict":
            usage = "ffnflow predict CONFIG [--run RUN] | MODEL IMAGE OUT [options]"
            _add_predict_options(command(name, stage.summary, usage=usage))
            continue
        by_hand = command(name, stage.summary)
        by_hand.add_argument("config", nargs="?", type=Path, metavar="CONFIG", help=_CONFIG_HELP)
        by_hand.set_defaults(run=None, restart=False)
        if name in ("train", "evaluate"):
            by_hand.add_argument("--run", help="needed if the config has several")
        if name == "train":
            by_hand.add_argument(
                "--restart", action="store_true", help="set the checkpoints aside, and start anew"
            )

    usage = "ffnflow segment MODEL IMAGE OUT [options]"
    _add_segment_options(
        command("segment", "Segment an image with an FFN or affinity model.", usage=usage)
    )
    _add_score_options(command("score", "Compare a segmentation with the truth."))

    _add_export_options(command("export", "Write a volume for Neuroglancer or webKnossos."))
    _add_view_options(command("view", "Show an image and its labels in Neuroglancer."))

    importer = command("import-checkpoint", "Turn a TF1 FFN checkpoint into a saved model.")
    importer.add_argument("prefix", metavar="PREFIX", help="such as model.ckpt-27465036")
    importer.add_argument("model", metavar="MODEL", type=Path, help="the folder to write")
    for flag in ("--fov", "--deltas"):
        importer.add_argument(flag, required=True, metavar="Z,Y,X")
    importer.add_argument("--mean", required=True, help="of the image, as in its training")
    importer.add_argument("--stddev", required=True)
    importer.add_argument("--voxel-size", metavar="Z,Y,X", help="of its training volume, in nm")

    compat = command("compat", "Run a stage with the flags of the original tools.")
    compat.add_argument("tool", choices=commands.COMPAT_TOOLS)
    compat.add_argument("flags", nargs=argparse.REMAINDER, help="`--help` lists them")
    return parser
