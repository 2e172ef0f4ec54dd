"""Ids survive an export, and exports and layers lie where their volumes do."""

import json

import numpy as np
import pytest
import zarr
from placed_forms import FORMS, Placed, write_hdf5
from support import blobs, chromium, wait_for

from ffnflow.errors import UserError
from ffnflow.export.exporting import export
from ffnflow.export.viewer import serving
from ffnflow.runtime.comm import Comm
from ffnflow.runtime.machine import Machine
from ffnflow.settings.exports import ExportSettings
from ffnflow.volumes.volume import open_volume

SHAPE, SIZE, CORNER = (4, 20, 140), (30, 6, 6), (60, 66, 30)


def labels_of(ids, dtype):
    return blobs(np.random.default_rng(0), SHAPE, ids, dtype)


def exported(source, output, **settings):
    export(str(source), output, ExportSettings(**settings), Machine(Comm(), 1))
    return output


def placed(folder, array):
    return write_hdf5(folder / "v.h5", array, resolution=SIZE, offset=CORNER)


def ids_by_level(path):
    levels = [open_volume(f"{path}[scale={number}]") for number in range(3)]
    return [np.unique(level.read(level.box)).tolist() for level in levels]


@pytest.mark.parametrize(
    ("dtype", "first"), [("u1", 1), ("u2", 1000), ("i2", 1000), ("f8", 2**30 + 1)]
)
def test_labels_that_could_be_an_image_need_their_kind(tmp_path, dtype, first):
    ids = list(range(first, first + 80, 10))
    source = placed(tmp_path, labels_of(ids, dtype))
    with pytest.raises(UserError, match="--kind image or --kind labels"):
        exported(source, tmp_path / "out")
    assert ids_by_level(exported(source, tmp_path / "out", kind="labels")) == [ids] * 3


@pytest.mark.parametrize("layout", ["ome-zarr", "precomputed"])
@pytest.mark.parametrize(
    ("dtype", "ids", "expected"),
    [("u8", [2**60 + 1, 2**60 + 2, 2**64 - 1], None), ("i4", [5, -1], [5, 2**64 - 1])],
)
def test_wide_integers_are_labels(tmp_path, layout, dtype, ids, expected):
    output = exported(placed(tmp_path, labels_of(ids, dtype)), tmp_path / "out", format=layout)
    assert ids_by_level(output) == [expected or ids] * 3


def test_an_array_marked_image_label_is_labels(tmp_path):
    volume = Placed(labels_of([100, 200], "u2"), np.array(SIZE, float), np.zeros(3))
    FORMS["ome_zarr_without_translation"].write(tmp_path / "v", volume)
    zarr.open_group(tmp_path / "v").attrs["image-label"] = {}
    assert ids_by_level(exported(tmp_path / "v", tmp_path / "out")) == [[100, 200]] * 3


def test_fractions_are_an_image(tmp_path):
    output = exported(placed(tmp_path, labels_of([0.25, 0.75], "f4")), tmp_path / "out")
    assert 0.5 in ids_by_level(output)[1]


def as_first_released(path):
    """Commit 4a2b56a left out `type`, and half a finest voxel."""
    header = json.loads((path / "zarr.json").read_text())
    [pyramid] = header["attributes"]["ome"]["multiscales"]
    del pyramid["type"]
    for level in pyramid["datasets"]:
        scale, translation = level["coordinateTransformations"]
        translation["translation"] = (np.subtract(scale["scale"], SIZE) / 2 + CORNER).tolist()
        zarr.open_array(path / level["path"]).attrs.put({})
    (path / "zarr.json").write_text(json.dumps(header))
    return path


@pytest.mark.parametrize("aged", [lambda path: path, as_first_released], ids=["new", "released"])
def test_each_level_starts_at_the_corner_even_if_it_is_blank(tmp_path, aged):
    output = aged(exported(placed(tmp_path, np.zeros(SHAPE, "u4")), tmp_path / "out"))
    assert [open_volume(f"{output}[scale={n}]").offset_nm for n in range(3)] == [CORNER] * 3
    assert ids_by_level(output) == [[0]] * 3


def test_precomputed_rounds_half_voxels_alike_on_each_axis(tmp_path):
    offset = np.multiply([-0.5, 0.5, 1.5], SIZE)
    source = write_hdf5(tmp_path / "v.h5", labels_of([1], "u4"), resolution=SIZE, offset=offset)
    output = exported(source, tmp_path / "out", format="precomputed")
    assert open_volume(str(output)).offset_nm == (0, 6, 12)


# Each layer's lower bounds in voxels, by the name of the axis, once all have loaded.
CORNERS = """() => {
    const spaces = viewer.layerManager.managedLayers.map(
        layer => layer.layer.dataSources[0].loadState?.transform?.value.outputSpace);
    return spaces.every(Boolean) && spaces.map(
        space => [..."zyx"].map(name => space.bounds.lowerBounds[space.names.indexOf(name)]));
}"""


def test_neuroglancer_puts_every_kind_of_layer_at_the_same_corner(tmp_path):
    source = placed(tmp_path, ids := labels_of([1, 2], "u4"))
    volume = Placed(ids.astype("u1"), np.array(SIZE, float), np.divide(CORNER, SIZE))
    FORMS["ome_zarr_without_translation"].write(tmp_path / "unplaced", volume)
    half_off = Placed(ids, volume.size * (1, 2, 2), (volume.start - 0.5) / (1, 2, 2))
    FORMS["ome_zarr_4_at_its_second_level"].write(tmp_path / "half off", half_off)
    layers = {
        "hdf5": source,
        "ome": exported(source, tmp_path / "ome"),
        "released": as_first_released(exported(source, tmp_path / "released")),
        "precomputed": exported(source, tmp_path / "precomputed", format="precomputed"),
        "coarse": f"{tmp_path}/ome[scale=1]",
        "half off": tmp_path / "half off",
        "unplaced": tmp_path / "unplaced",
    }
    references = {name: str(path) for name, path in layers.items()}
    with serving(str(source), references) as address, chromium() as page:
        page.goto(address)
        wait_for(lambda: page.evaluate("window.viewer?.layerManager.managedLayers[7]?.name"), "all")
        corners = wait_for(lambda: page.evaluate(CORNERS), "the layers' headers", seconds=60)
    np.testing.assert_allclose(corners, [volume.start] * 8, atol=1e-3)
