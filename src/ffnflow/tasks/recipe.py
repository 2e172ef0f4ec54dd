"""The best way that we know to train the compact network. A run's own keys come first."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from ffnflow.geometry import Vec3, VoxelSize, has_thick_sections
from ffnflow.settings.affinity import AffinityRun
from ffnflow.settings.augment import Elastic
from ffnflow.settings.compact import CompactNetwork, cell_for
from ffnflow.settings.mask import MaskRun
from ffnflow.settings.segmentation import SegmentationSettings
from ffnflow.volumes.headers import Header

DenseRun = AffinityRun | MaskRun
Sections = dict[str, Any]

_OF_BOTH_TASKS: Sections = {
    "batch_size": 1,
    "optimizer": {
        "name": "muon",
        "learning_rate": 2e-3,
        "beta2": 0.99,
        "weight_decay": 0.1,
        "precision": "auto",
    },
    "schedule": {"decay": "linear"},
}
# Thick sections have few mirror images to learn from, so they are also turned and bent.
_BENDING = Elastic(spacing=(4, 40, 40), jitter=(0, 2, 2), rotation=(0, 90))


def with_recipe(
    run: DenseRun, training: Sequence[Header], shared: SegmentationSettings
) -> DenseRun:
    """`shared` is the top-level `segmentation`, whose keys also come before the recipe."""
    assert isinstance(run.model, CompactNetwork)
    sizes = [header.voxel_size for header in training]
    thickest = max(sizes, key=has_thick_sections, default=None)
    room = room_in(training)
    model = run.model
    if isinstance(run, MaskRun) and thickest and "flat_pools" not in model.model_fields_set:
        model = model.model_copy(update={"flat_pools": _flat_pools(model, thickest)})
    run = run.model_copy(update={"model": model.resolved_for(thickest, room)})
    is_thick = has_thick_sections(thickest) or run.model.is_flat
    recipe: Sections = _OF_BOTH_TASKS | {"augment": {"intensity": {"per_section": is_thick}}}
    if isinstance(run, AffinityRun):
        recipe = _overlaid(recipe, _for_affinities(run, training, is_thick))
    else:
        recipe = _overlaid(recipe, _for_masks(run, training))
    for key in shared.model_fields_set:
        recipe["segmentation"].pop(key, None)
    given = run.model_dump(exclude_unset=True)
    given["segmentation"] = given.get("segmentation") or {}
    return type(run).model_validate(_overlaid(recipe, given))


def _for_affinities(run: AffinityRun, training: Sequence[Header], is_thick: bool) -> Sections:
    in_plane = (1, 3, 9)
    across = (1, 2, 3) if is_thick else in_plane
    offsets = [
        offset
        for z, n in zip(across, in_plane, strict=True)
        for offset in ((-z, 0, 0), (0, -n, 0), (0, 0, -n))
    ]
    augment: Sections = {"permute": _swappable_axes(run.geometry.fov, training)}
    depth, side = run.geometry.fov[0], max(run.geometry.fov[1:])
    if is_thick and _can_turn(_BENDING.extent((depth, side, side)), training):
        augment["elastic"] = _BENDING.changed()
    return {
        "model": {"neighborhood": offsets},
        "loss": {"name": "bce", "balance_clip": 0.33},  # a boundary counts double
        "sampling": {"candidates": 8},
        "augment": augment,
        "segmentation": {"merge": "learnt", "flips": _flips(run)},
    }


def _for_masks(run: MaskRun, training: Sequence[Header]) -> Sections:
    turns = _can_turn(run.geometry.fov, training) and not run.augment.elastic
    return {"augment": {"rotation": turns}, "segmentation": {"flips": _flips(run)}}


def _flat_pools(model: CompactNetwork, voxel_size: VoxelSize) -> int:
    """Until a cell is less than twice as deep as wide."""
    depth, _, width = map(operator.mul, model.cell or cell_for(voxel_size), voxel_size)
    return min(max(math.floor(math.log2(depth / width)), 0), len(model.channels) - 1)


def _flips(run: DenseRun) -> int:
    """A network that has not learnt from mirror images is not asked about them."""
    return 2 if len(run.augment.reflect) == 3 else 1


def room_in(training: Sequence[Header]) -> Vec3 | None:
    """The largest FOV that every volume holds, even with y and x swapped."""
    if not training:
        return None
    z, y, x = map(min, zip(*(header.label_box.shape for header in training), strict=True))
    return z, min(y, x), min(y, x)


def _swappable_axes(fov: Vec3, training: Sequence[Header]) -> tuple[int, ...]:
    """Those that are alike in every volume, and along which the FOV's longest side fits."""
    for axes in ((0, 1, 2), (1, 2)):
        longest = max(fov[axis] for axis in axes)
        if min(fov[axis] for axis in axes) > 1 and all(
            len({(header.voxel_size or (1, 1, 1))[axis] for axis in axes}) == 1
            and min(header.label_box.shape[axis] for axis in axes) >= longest
            for header in training
        ):
            return axes
    return ()


def _can_turn(needed: Vec3, training: Sequence[Header]) -> bool:
    """Whether the pixels are square, and there is room for what a turned example reads."""
    room, sizes = room_in(training), [header.voxel_size or (1, 1, 1) for header in training]
    are_square = all(math.isclose(y, x, rel_tol=0.05) for _, y, x in sizes)
    return room is not None and are_square and all(map(operator.le, needed, room))


def _overlaid(below: Sections, above: Sections) -> Sections:
    both = {
        key: _overlaid(below[key], value)
        for key, value in above.items()
        if isinstance(value, dict) and isinstance(below.get(key), dict) and key != "elastic"
    }
    return below | above | both
