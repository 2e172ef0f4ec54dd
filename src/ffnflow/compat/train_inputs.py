"""Opens what the trainer's flags name: volumes, coordinate files and checkpoints."""

import glob
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from ffnflow.artifacts.checkpoints import Checkpoint, checkpoint_of
from ffnflow.artifacts.documents import read_archive
from ffnflow.artifacts.models import read_card, read_weights
from ffnflow.compat.checkpoint import read_checkpoint
from ffnflow.compat.flags import Flags, named_volumes
from ffnflow.errors import UserError
from ffnflow.geometry import Vec3, show
from ffnflow.settings.cards import Scale
from ffnflow.settings.volumes import Membrane, VolumeSource
from ffnflow.training.records import read_shard
from ffnflow.volumes.normalised import NormalisedVolume

_NEEDED = ("data_volumes", "label_volumes")


def open_volumes(
    flags: Flags, scales_of: Callable[[list[str]], Mapping[str, Scale]], with_membrane: bool = False
) -> dict[str, NormalisedVolume]:
    """Opens what --data_volumes, --label_volumes and any --weights_volumes list."""
    texts = flags.model_dump(include={*_NEEDED, "weights_volumes"})
    lists = {
        flag: named_volumes(flag, text) for flag, text in texts.items() if text or flag in _NEEDED
    }
    images = lists["data_volumes"]
    for flag, named in lists.items():
        if named.keys() != images.keys():
            raise UserError(f"--data_volumes names {list(images)}, but --{flag} {list(named)}.")
    scales, channels, volumes = scales_of(list(images)), 2 if with_membrane else 1, {}
    for name, image in images.items():
        # Unchecked, because the original tools allow any name.
        source = VolumeSource.model_construct(
            name=name,
            image=f"{image}[0]" if with_membrane else image,
            labels=lists["label_volumes"][name],
            weights=lists.get("weights_volumes", {}).get(name),
            membrane=Membrane(path=f"{image}[1]") if with_membrane else None,
        )
        volumes[name] = NormalisedVolume(source, [scales[name]] * channels, len(images))
    return volumes


def survey_coordinates(
    pattern: str, volumes: Mapping[str, NormalisedVolume], margin: Vec3
) -> dict[Path, int]:
    """Count each file's records, and make sure that the volumes have room for them all."""
    pattern = os.path.expanduser(pattern)
    found = [pattern] if os.path.isfile(pattern) else glob.glob(pattern) or glob.glob(f"{pattern}*")
    counts = {}
    for path in sorted(Path(name) for name in found if os.path.isfile(name)):
        names, which, centers = read_shard(path)
        if set(names) - volumes.keys():
            raise UserError(
                f"{path} names the volumes {names}, but the flags give {list(volumes)}."
            )
        for number, name in enumerate(names):
            room, mine = volumes[name].image_box.shrink(margin), centers[which == number]
            outside = mine[((mine < room.start) | (mine >= np.array(room.stop))).any(axis=1)]
            if len(outside):
                raise UserError(
                    f"{path}: {len(outside)} centres, such as z,y,x {outside[0].tolist()}, are too "
                    f"near the border of {name!r} ({show(volumes[name].image_box.shape)}). Build "
                    f"them with --margin {','.join(map(str, margin))}."
                )
        counts[path] = len(centers)
    if not any(counts.values()):
        raise UserError(f"Coordinates: {pattern!r} is no file, prefix or glob with records.")
    return counts


def read_start(name: str | None, folder: Path) -> Checkpoint | None:
    """What `--load_from_ckpt` names, or else what the original trainer left in the folder."""
    if name is None:
        latest = tf.train.latest_checkpoint(str(folder))
        return checkpoint_of(*read_checkpoint(latest)) if latest else None
    path = Path(name).expanduser()
    if path.suffix == ".npz":
        header, arrays = read_archive(path, "checkpoint", "learner/")
        return {"step": header["step"]}, arrays
    if path.is_dir():
        return checkpoint_of(read_weights(path), read_card(path).step)
    return checkpoint_of(*read_checkpoint(name))
