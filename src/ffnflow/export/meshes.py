"""Neuroglancer's single-resolution meshes: a file for each segment in each block, and a list."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ffnflow.geometry import Vec3, VoxelSize
from ffnflow.volumes.ids import has_id

FOLDER = "mesh"
_REDUCTION = 100  # of the triangles, unless a vertex would move by more than a voxel


def write_meshes(
    folder: Path, block: int, labels: np.ndarray, corner: Vec3, size: VoxelSize, ids: Sequence[int]
) -> None:
    """Mesh a block, which must overlap the next ones by a voxel. No `ids` stands for all."""
    import zmesh

    mesher = zmesh.Mesher(size[::-1])
    mesher.mesh((np.where(has_id(labels, ids), labels, 0) if ids else labels).T)
    (folder / FOLDER).mkdir(exist_ok=True)
    for segment in mesher.ids():
        mesh = mesher.get(segment, reduction_factor=_REDUCTION, max_error=min(size))
        mesh.vertices += (np.add(corner, 0.5) * size)[::-1].astype(np.float32)
        (folder / FOLDER / f"{segment}_{block}").write_bytes(mesh.to_precomputed())


def list_meshes(folder: Path) -> None:
    parts = defaultdict(list)
    for file in sorted((folder / FOLDER).glob("*_*")):
        parts[file.name.partition("_")[0]].append(file.name)
    for segment, names in parts.items():
        (folder / FOLDER / f"{segment}:0").write_text(json.dumps({"fragments": names}))
    (folder / FOLDER / "info").write_text(json.dumps({"@type": "neuroglancer_legacy_mesh"}))
