"""Reads checkpoints of the original TF1 network."""

import re
from pathlib import Path
from typing import Any

import tensorflow as tf
from pydantic import PositiveFloat

from ffnflow.artifacts.documents import Arrays
from ffnflow.artifacts.models import save_model
from ffnflow.errors import UserError
from ffnflow.log import log
from ffnflow.models import weights
from ffnflow.settings.base import Extent, Nanometres, OddSize, Settings, explained
from ffnflow.settings.cards import FfnCard, Normalisation
from ffnflow.settings.ffn import FfnRun, Thresholds
from ffnflow.settings.networks import StandardNetwork
from ffnflow.tasks.ffn.network import build_network

_VARIABLE = re.compile(r"seed_update/(conv\w+)/(weights|biases)")
_KERAS_NAMES = {"weights": "kernel", "biases": "bias"}


class _Facts(Settings):
    """What a TF1 checkpoint does not record."""

    fov: OddSize
    deltas: Extent
    mean: float
    stddev: PositiveFloat
    voxel_size: Nanometres | None = None


def read_checkpoint(prefix: str) -> tuple[Arrays, int]:
    """The network's weights under our names, and the step. Both order kernels z,y,x,in,out."""
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(Path(prefix).expanduser()))
    try:
        reader = tf.train.load_checkpoint(prefix)
        names = reader.get_variable_to_shape_map()
        arrays = {
            f"{match[1]}/{_KERAS_NAMES[match[2]]}": reader.get_tensor(match[0])
            for match in filter(None, map(_VARIABLE.fullmatch, names))
        }
        step = int(reader.get_tensor("global_step")) if "global_step" in names else 0
    except (tf.errors.OpError, ValueError, IndexError):
        raise UserError(
            f"Cannot read the checkpoint {prefix}. It needs whole files {prefix}.index and "
            f"{prefix}.data-*."
        ) from None
    if "conv0_a/kernel" not in arrays:
        raise UserError(f"{prefix} holds no FFN: it has no seed_update/conv0_a/weights.")
    if others := sorted(name for name in names if re.search("moving_mean|gamma", name)):
        raise UserError(
            f"{prefix} has normalisation layers ({others[0]}), which cannot be imported."
        )
    return arrays, step


def import_checkpoint(prefix: str, folder: Path, options: dict[str, Any]) -> None:
    with explained("import-checkpoint"):
        facts = _Facts(**options)
    arrays, step = read_checkpoint(prefix)
    model = StandardNetwork(
        fov=facts.fov,
        deltas=facts.deltas,
        depth=sum(name.endswith("_a/kernel") for name in arrays),
        features=arrays["conv0_a/kernel"].shape[-1],
    )
    network = build_network(model, FfnRun(model=model).geometry)
    weights.assign(network.weights, arrays, prefix)  # to prove that they fit
    card = FfnCard(
        task="ffn",
        model=model,
        thresholds=Thresholds(),
        voxel_size=facts.voxel_size,
        normalisation=Normalisation(mean=facts.mean, stddev=facts.stddev, per_volume=False),
        step=step,
    )
    save_model(folder, card, arrays)
    log.info(f"Saved {folder}: depth {model.depth}, {model.features} features, step {step}.")
