"""Skeletons from SWC and NML files, placed in an image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ffnflow.errors import UserError
from ffnflow.geometry import Box, VoxelSize, show
from ffnflow.settings.volumes import SkeletonSource
from ffnflow.volumes import nml
from ffnflow.volumes.pairing import are_equal_sizes

_NM = {"nm": 1, "um": 1000}
_NML_UNITS = {"nanometer": 1, "micrometer": 1000}
_SUFFIXES = (".swc", ".nml", ".xml", ".zip")
_ENDINGS_IN_A_FOLDER = (".swc", ".nml", ".k.zip", nml.KNOSSOS_FILE)


@dataclass(frozen=True)
class Skeletons:
    positions: np.ndarray  # float (nodes, 3): z,y,x in voxels, of which voxel i spans i to i + 1
    owners: np.ndarray  # each node's skeleton, from 1
    edges: np.ndarray  # (edges, 2) nodes
    radii: np.ndarray  # of each node, in voxels along x; 0 if the file states none
    uncut: "Skeletons | None" = None  # what these nodes were chosen from

    @staticmethod
    def joined(parts: Sequence["Skeletons"]) -> "Skeletons":
        positions, owners, edges = [np.empty((0, 3))], [np.empty(0, int)], [np.empty((0, 2), int)]
        radii, nodes, skeletons = [np.empty(0)], 0, 0
        for part in parts:
            positions.append(part.positions)
            owners.append(part.owners + skeletons)
            edges.append(part.edges + nodes)
            radii.append(part.radii)
            nodes, skeletons = nodes + len(part.owners), skeletons + part.owners.max(initial=0)
        return Skeletons(
            np.concatenate(positions),
            np.concatenate(owners),
            np.concatenate(edges),
            np.concatenate(radii),
        )

    @property
    def voxels(self) -> np.ndarray:
        return np.floor(self.positions + 1e-3).astype(int)  # i × size / size may fall short of i

    def lies_in(self, box: Box) -> np.ndarray:
        return np.all((self.voxels >= box.start) & (self.voxels < box.stop), axis=1)

    def keeping(self, nodes: np.ndarray) -> "Skeletons":
        """The chosen nodes, and the edges between them."""
        edges = (np.cumsum(nodes) - 1)[self.edges[nodes[self.edges].all(axis=1)]]
        uncut = self.uncut or self
        return Skeletons(self.positions[nodes], self.owners[nodes], edges, self.radii[nodes], uncut)

    def components(self) -> np.ndarray:
        """A number from 0 for each node, which those share that edges connect."""
        from scipy import sparse  # most dry runs are spared the import

        count = len(self.owners)
        links = sparse.coo_array((np.ones(len(self.edges)), tuple(self.edges.T)), (count, count))
        return sparse.csgraph.connected_components(links, directed=False)[1]

    def scaled(self, factors: np.ndarray) -> "Skeletons":
        return replace(self, positions=self.positions * factors, radii=self.radii * factors[2])


@dataclass(frozen=True)
class Frame:
    """An image, whose first voxel lies at `offset_nm`."""

    box: Box
    voxel_size: VoxelSize | None
    offset_nm: VoxelSize | None


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() in _SUFFIXES else []
    listed = sorted(path.glob("[!.]*"))
    return [file for file in listed if file.name.lower().endswith(_ENDINGS_IN_A_FOLDER)]


def is_skeleton_path(path: Path) -> bool:
    return bool(_files_at(path))


def skeleton_files(source: SkeletonSource) -> list[Path]:
    path = Path(source.path).expanduser()
    if not path.exists():
        raise UserError(f"The skeletons {path} do not exist (looked for {path.absolute()}).")
    if not (files := _files_at(path)):
        raise UserError(
            f"{path} is no .swc, .nml, .k.zip or {nml.KNOSSOS_FILE} file, nor a folder of them."
        )
    return files


def read_skeletons(source: SkeletonSource, frame: Frame, box: Box) -> Skeletons:
    """What lies in this box of the image, in voxels from the box's corner."""
    parts, unscaled, is_folder = [], [], Path(source.path).expanduser().is_dir()
    for file in skeleton_files(source):
        is_swc = file.suffix.lower() == ".swc"
        part, scale = (_read_swc(file, is_folder), None) if is_swc else _read_nml(file)
        unscaled.append(part)
        if scale is not None and not source.unit:
            if frame.voxel_size and are_equal_sizes(tuple(scale), frame.voxel_size):
                scale = np.array(frame.voxel_size)  # or distant nodes would move by a voxel
            part = part.scaled(scale)
        unit = source.unit or ("nm" if is_swc or scale is not None else "voxel")
        if unit != "voxel" and not frame.voxel_size:
            raise UserError(f"{file} is read in {unit}, so give the volume's `voxel_size`.")
        parts.append(_placed(part, unit, frame))
    skeletons = Skeletons.joined(parts)
    if not len(skeletons.edges):
        raise UserError(f"{source.path} holds no two linked nodes, so there is nothing to score.")
    _check_unit(source, skeletons, Skeletons.joined(unscaled), frame)
    inside = skeletons.lies_in(box)
    skeletons = replace(skeletons, positions=skeletons.positions - box.start).keeping(inside)
    if not len(skeletons.edges):
        raise UserError(f"No edge of {source.path} lies in the box {box}. Choose another box.")
    return skeletons


def _placed(skeletons: Skeletons, unit: str, frame: Frame) -> Skeletons:
    if unit == "voxel":
        return skeletons
    size = np.array(frame.voxel_size)
    scaled = skeletons.scaled(_NM[unit] / size)
    return replace(scaled, positions=scaled.positions - np.divide(frame.offset_nm or 0, size))


def _check_unit(source: SkeletonSource, placed: Skeletons, given: Skeletons, frame: Frame) -> None:
    """Refuse a wrong unit. Fitting proves little: too small a one shrinks all into a corner."""
    units = ["voxel", *(_NM if frame.voxel_size else ())]
    readings = {unit: _placed(given, unit, frame) for unit in units}
    spans = {
        unit: np.ptp(one.positions, axis=0).sum()
        for unit, one in readings.items()
        if one.lies_in(frame.box).mean() >= 0.5
    }
    likely = max(spans, key=spans.__getitem__, default=None)
    outside = 1 - placed.lies_in(frame.box).mean()
    if outside > 0.5:
        z, y, x = given.positions.max(axis=0)
        advice = "No unit fits. Check the image's `offset` attribute, or cut them to the image."
        if likely:
            advice = f"They fit with `unit: {likely}`."
        raise UserError(
            f"{outside:.0%} of the nodes of {source.path} lie outside the image "
            f"({show(frame.box.shape)} voxels). They reach z {z:g}, y {y:g}, x {x:g}. {advice}"
        )
    is_unstated = not source.unit and skeleton_files(source)[0].suffix.lower() == ".swc"
    if likely and is_unstated and spans[likely] > 1.5 * np.ptp(placed.positions, axis=0).sum():
        raise UserError(
            f"{source.path} fits the image in nm, but fills more of it with `unit: {likely}`. "
            "SWC files do not state their unit, so give one: nm, um or voxel."
        )


def _linked(file: Path, ids: Sequence[int], links: Sequence[Sequence[int]]) -> np.ndarray:
    index = {node: place for place, node in enumerate(ids)}
    if len(index) < len(ids):
        twice = next(node for place, node in enumerate(ids) if index[node] != place)
        raise UserError(f"{file} has two nodes with the id {twice}. Give each its own.")
    if missing := [node for link in links for node in link if node not in index]:
        raise UserError(f"{file} links to the node {missing[0]}, which it does not hold.")
    return np.array([[index[node] for node in link] for link in links], int).reshape(-1, 2)


def _read_swc(file: Path, is_one_neuron: bool) -> Skeletons:
    ids, parents, rows = [], [], []
    for number, line in enumerate(file.read_text("utf-8-sig", "replace").splitlines(), 1):
        if cells := line.partition("#")[0].split():
            try:
                node, _, x, y, z, radius, parent = cells[:7]
                position = np.asarray_chkfinite([float(z), float(y), float(x)])
                rows.append((*position, _radius(radius)))
                ids.append(_exact_id(node))
                parents.append(_exact_id(parent))
            except (ValueError, OverflowError):
                raise UserError(
                    f"Line {number} of {file} is {line[:80]!r}. An SWC line has seven numbers "
                    "with spaces between them: id, type, x, y, z, radius, parent."
                ) from None
    roots = {-1} if 0 in ids else {-1, 0}
    edges = _linked(
        file, ids, [link for link in zip(ids, parents, strict=True) if link[1] not in roots]
    )
    numbers = np.array(rows).reshape(-1, 4)
    skeletons = Skeletons(numbers[:, :3], np.ones(len(ids), int), edges, numbers[:, 3])
    if rows and not is_one_neuron:
        return replace(skeletons, owners=1 + skeletons.components())
    return skeletons


def _exact_id(text: str) -> int:
    """Some writers give ids as 12.0 or 1.2e+01, and others have more digits than a float."""
    try:
        return int(text)
    except ValueError:
        return int(float(text))


def _radius(text: str) -> float:
    """Writers mark an unknown radius as negative or NaN."""
    radius = float(text)
    return radius if 0 < radius < np.inf else 0.0


def _read_nml(file: Path) -> tuple[Skeletons, np.ndarray | None]:
    """The trees, in the file's own voxels, and the size of those in nm if it is stated."""
    root, scale = nml.parse_nml(file), None
    try:
        skeletons = Skeletons.joined([_tree_of(file, thing) for thing in root.iter("thing")])
        skeletons = replace(skeletons, positions=skeletons.positions - nml.first_voxel(root))
        if (stated := root.find("parameters/scale")) is not None:
            unit = stated.get("unit", "nanometer")
            if unit not in _NML_UNITS:
                raise UserError(f"{file} is in the unit {unit!r}; use {' or '.join(_NML_UNITS)}.")
            if (size := _zyx(stated)).min() <= 0:
                raise UserError(f"{file} states the scale {show(size)}; it must be positive.")
            scale = size * _NML_UNITS[unit]
            if not nml.is_from_knossos(root):  # webKnossos gives radii in the unit of the scale
                skeletons = replace(skeletons, radii=skeletons.radii / size[2])
    except KeyError as error:
        raise UserError(f"{file} has a node, edge or scale without {error}.") from None
    except ValueError as error:
        raise UserError(f"{file} is not valid NML: {error}.") from None
    return skeletons, scale


def _tree_of(file: Path, thing: ElementTree.Element) -> Skeletons:
    nodes = list(thing.iter("node"))
    ids = [int(node.attrib["id"]) for node in nodes]
    links = [
        (int(edge.attrib["source"]), int(edge.attrib["target"])) for edge in thing.iter("edge")
    ]
    positions = np.array(list(map(_zyx, nodes))).reshape(-1, 3)
    radii = np.array([_radius(node.get("radius", "0")) for node in nodes])
    return Skeletons(positions, np.ones(len(ids), int), _linked(file, ids, links), radii)


def _zyx(element: ElementTree.Element) -> np.ndarray:
    return np.asarray_chkfinite([float(element.attrib[axis]) for axis in "zyx"])
