"""We read what the field's libraries write, and they read our results."""

import numpy as np
import pytest
import zarr
from cloudvolume import CloudVolume
from funlib.persistence import open_ds, prepare_ds
from ome_zarr.format import FormatV04, FormatV05
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from ome_zarr.writer import write_multiscale, write_multiscale_labels
from placed_forms import ome_steps, write_hdf5

from ffnflow.artifacts import groups, zarrs
from ffnflow.export.exporting import export
from ffnflow.runtime.comm import Comm
from ffnflow.runtime.machine import Machine
from ffnflow.settings.exports import ExportSettings
from ffnflow.volumes.volume import open_volume

VOXELS = np.random.default_rng(0).integers(256, size=(5, 12, 70), dtype=np.uint8)
SIZE, CORNER = (30, 6, 8), (60, 66, 40)


def found_in(reference):
    volume = open_volume(str(reference))
    return volume.read(volume.box).tolist(), volume.voxel_size, volume.offset_nm


def exported(folder, array, **settings):
    source = write_hdf5(folder / "v.h5", array, resolution=SIZE, offset=CORNER)
    export(str(source), folder / "out", ExportSettings(**settings), Machine(Comm(), 1))
    return folder / "out"


def test_we_read_funlib(tmp_path):
    shape = (2, *VOXELS.shape)
    prepare_ds(tmp_path / "placed.zarr", shape, CORNER, SIZE, dtype="u1")[:] = [~VOXELS, VOXELS]
    prepare_ds(tmp_path / "bare.zarr", VOXELS.shape, dtype="u1")[:] = VOXELS
    assert found_in(f"{tmp_path}/placed.zarr[1]") == (VOXELS.tolist(), SIZE, CORNER)
    assert found_in(tmp_path / "bare.zarr")[:2] == (VOXELS.tolist(), None)


@pytest.mark.parametrize("array", [VOXELS, np.stack([VOXELS, ~VOXELS] * 4, axis=-1)])
def test_funlib_reads_our_volumes_and_so_do_we_from_hdf5(tmp_path, array):
    place = {"resolution": SIZE, "offset": CORNER}
    stored = zarrs.create_sharded_array(tmp_path / "v", array.shape, "uint8", array.shape, place)
    zarrs.write_zarr(stored, array, tmp_path)
    theirs = open_ds(tmp_path / "v")
    assert (theirs.voxel_size, theirs.roi.offset, theirs.units) == (SIZE, CORNER, ["nm"] * 3)
    np.testing.assert_array_equal(theirs[theirs.roi], array)
    zarrs.mark_zarr_group(tmp_path, {})
    groups.copy_to_hdf5(tmp_path, path := tmp_path / ".copy.h5")
    assert found_in(f"{path}[0]") == (VOXELS.tolist(), SIZE, CORNER)


def test_funlib_and_ome_zarr_read_each_level_of_an_export(tmp_path):
    output = exported(tmp_path, VOXELS)
    [image] = Reader(parse_url(output))()
    np.testing.assert_array_equal(image.data[0], VOXELS)
    for number, size in enumerate([SIZE, (30, 12, 16)]):
        steps = ome_steps(size, np.add(CORNER, np.divide(size, 2)))
        assert image.metadata["coordinateTransformations"][number] == steps
        level = open_ds(output / str(number))
        assert (level.voxel_size, level.roi.offset) == (size, CORNER)
        voxels = np.asarray(image.data[number]).tolist()
        assert found_in(f"{output}[scale={number}]") == (voxels, size, CORNER)


@pytest.mark.parametrize("version", [FormatV04(), FormatV05()], ids=["0.4", "0.5"])
def test_we_read_ome_zarr_and_its_labels(tmp_path, version):
    group = zarr.open_group(tmp_path, zarr_format=version.zarr_format)
    axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    steps = [ome_steps(SIZE, np.add(CORNER, np.divide(SIZE, 2)).tolist())]
    options = {"fmt": version, "axes": axes, "coordinate_transformations": steps}
    write_multiscale([VOXELS], group, **options)
    write_multiscale_labels([VOXELS // 64], group, "cells", **options)
    assert found_in(tmp_path) == (VOXELS.tolist(), SIZE, CORNER)
    assert found_in(f"{tmp_path}:labels/cells") == ((VOXELS // 64).tolist(), SIZE, CORNER)
    assert open_volume(f"{tmp_path}:labels/cells").looks_like_labels
    assert not open_volume(str(tmp_path)).looks_like_labels


@pytest.mark.parametrize(("kind", "value"), [("image", 7), ("labels", 7), ("labels", 0)])
def test_cloudvolume_reads_an_export_with_blank_chunks_and_shards(tmp_path, kind, value):
    array = np.zeros((66, 5, 330), np.uint8)
    array[1, 2, 3] = array[65, 4, 130] = value
    output = exported(tmp_path, array, format="precomputed", kind=kind)
    for mip in (0, 1):
        theirs = CloudVolume(f"file://{output}", mip=mip, progress=False)[:, :, :][..., 0].T
        assert theirs.tolist() == found_in(f"{output}[scale={mip}]")[0]
    assert found_in(output) == (array.tolist(), SIZE, CORNER)
