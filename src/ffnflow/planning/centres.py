"""The partition and coordinate jobs of a run. Runs that need the same work get the same label."""

import hashlib
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ffnflow.errors import UserError
from ffnflow.geometry import Vec3
from ffnflow.settings.base import canonical_json
from ffnflow.settings.config import Config
from ffnflow.settings.ffn import FfnRun
from ffnflow.settings.jobs import CoordinateJob, PartitionJob
from ffnflow.settings.mask import MaskRun, SparseDraw
from ffnflow.settings.stages import CoordinateRules, PartitionRules
from ffnflow.volumes.headers import Header


def _text(size: Vec3) -> str:
    return "x".join(map(str, size))


def border(run: FfnRun | MaskRun, config: Config) -> Vec3:
    """The rim of the labels that gets no class."""
    return (0, 0, 0) if run.task == "mask" else config.partitions.radius or run.geometry.radius


def _kind(run: FfnRun | MaskRun, config: Config, trains: bool) -> tuple[str, dict[str, Any]]:
    """A name for the run's partitions, and the fields that set their job apart."""
    if run.task == "ffn":
        return f"radius-{_text(border(run, config))}", {"radius": border(run, config)}
    classes, radius = run.model.classes, run.sampling.radius
    if trains and run.sampling.policy == "sparse":
        fields = {"classes": classes, "radius": radius, "sparse": True}
        return f"classes-{classes}_near-{_text(radius)}", fields
    return f"classes-{classes}", {"classes": classes, "radius": (0, 0, 0)}


def partition_job(header: Header, run: FfnRun | MaskRun, config: Config) -> PartitionJob:
    name, settings = header.row.name, config.partitions
    kind, fields = _kind(run, config, trains=header.row.role == "train")
    if run.task == "ffn":
        fields |= {
            "rules": settings.model_dump(include=set(PartitionRules.model_fields)),
            "ids": settings.ids.get(name),
            "spheres": settings.exclusion_spheres.get(name, ()),
        }
    return PartitionJob(label=f"{name}_{kind}", volume=header.truth(), **fields)


def coordinate_job(
    name: str,
    run: FfnRun | MaskRun,
    training: Sequence[Header],
    partitions: dict[str, Path],
    config: Config,
) -> CoordinateJob:
    own = run.coordinates.model_dump(exclude_unset=True) if run.coordinates else {}
    rules = config.coordinates.model_dump(exclude={"ranks"}) | own
    needed = run.geometry.margin
    margin = rules["margin"] = rules["margin"] or needed
    if any(map(operator.lt, margin, needed)):
        raise UserError(
            f"coordinates.margin: found {list(margin)}, but run {name!r} reads {list(needed)} "
            "voxels around each centre. Give at least that, or leave the key out."
        )
    for header in training:
        header.check_room(border(run, config), margin, name, run.geometry.fov)
    sparse = None
    if run.task == "mask":
        rules["include_background"] = True  # class 0 is a class like any other
        if run.sampling.policy == "sparse":
            sparse = SparseDraw(samples=run.sampling.samples, true_ratio=run.sampling.true_ratio)
            own |= sparse.changed()
    if run.sampling.volumes:
        own["volumes"] = list(partitions)
    label = f"{_kind(run, config, trains=True)[0]}_margin-{_text(margin)}"
    if own:
        label += "_" + hashlib.sha256(canonical_json(own).encode()).hexdigest()[:8]
    return CoordinateJob(
        label=label,
        partitions=partitions,
        rules=CoordinateRules.model_validate(rules),
        sparse=sparse,
        seed=config.random_seed,
    )
