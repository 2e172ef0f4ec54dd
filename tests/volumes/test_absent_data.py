"""What is missing is refused by name, and never read as zeros."""

import json
import os
import shutil

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from placed_forms import FORMS, Placed, write_hdf5, write_precomputed

from ffnflow.artifacts import zarrs
from ffnflow.errors import UserError
from ffnflow.volumes.volume import open_volume

VOXELS = np.random.default_rng(0).integers(1, 256, size=(6, 8, 10), dtype=np.uint8)


def written(name, folder):
    form = FORMS[name]
    volume = Placed(VOXELS.astype(form.types[0]), np.array([30.0, 6, 8]), np.array([1, 2, 3]))
    return form.write(folder / "v", volume) or folder / "v"


def read(reference):
    volume = open_volume(str(reference))
    return volume.read(volume.box)


@pytest.mark.parametrize(
    ("form", "lost", "message"),
    [
        ("zarr2", "v/[0-9]*", "v holds no chunks"),
        ("zarr2_nested_without_saying_so", "v/*/*/*", "v holds no chunks"),
        ("zarr3_sharded", "v/c", "v holds no chunks"),
        ("n5", "v/[0-9]", "v holds no chunks"),
        ("precomputed", "v/*/*", "holds no chunks"),
        ("ome_zarr_4_at_its_second_level", "v/coarse", "coarse is missing"),
        ("n5_of_paintera", "v/ids/fragment*/0", "assignment holds no chunks"),
        ("hdf5_link", "target.h5", "link to target.h5:v, which is missing"),
        ("hdf5_virtual", "part3.h5", "from .*part3.h5:v, but that file is missing"),
        ("hdf5_external", "voxels.raw", "voxels.raw, which is missing"),
        ("png_sections", "v/z9.png", "z10.png follows z8.png. Add"),
        ("tiff_sections", "v/s[12]0_*", "s15_ch0.tif follows s5_ch0.tif, and there are 1 more"),
        ("ome_tiff_for_each_section", "v/z5.ome.tif", "1 cannot be found, such as .*z5.ome.tif"),
        ("one_ome_tiff_of_a_set_with_a_companion", "v/z0.*", "such as .*z0.ome.tif"),
        ("one_ome_tiff_of_a_set_with_a_companion", "v/*.ome", "companion.ome, which is missing"),
    ],
)
def test_lost_files_are_named(tmp_path, form, lost, message):
    reference = str(written(form, tmp_path))
    for path in list(tmp_path.glob(lost)):
        (shutil.rmtree if path.is_dir() else os.remove)(path)
    with pytest.raises(UserError, match=message):
        open_volume(reference)


@pytest.mark.parametrize(
    ("form", "other"),
    [
        ("hdf5_link", "target.h5"),
        ("hdf5_virtual", "part3.h5"),
        ("hdf5_external", "voxels.raw"),
        ("n5_of_bigdataviewer", "v.xml"),
        ("n5_of_paintera", "v/ids/fragment-segment-assignment"),
        ("one_ome_tiff_of_a_set_with_a_companion", "v/z0.ome.tif"),
        ("one_ome_tiff_of_a_set_with_a_companion", "v/all.companion.ome"),
    ],
)
def test_reruns_watch_the_other_files_too(tmp_path, form, other):
    assert tmp_path / other in open_volume(str(written(form, tmp_path))).files


@pytest.mark.parametrize(
    "form", ["tiff_of_imagej", "ome_tiff", "tiff_of_appended_pages", "tiff_without_a_description"]
)
def test_a_tiff_that_is_cut_anywhere_is_refused_or_whole(tmp_path, form):
    path, refusals = written(form, tmp_path), 0
    for length in range(path.stat().st_size - 1, 0, -23):
        os.truncate(path, length)
        try:
            np.testing.assert_array_equal(read(path), VOXELS, err_msg=f"cut at {length}")
        except UserError:
            refusals += 1
    assert refusals > 20


def test_an_ome_tiff_with_fewer_sections_than_it_states(tmp_path):
    path = written("ome_tiff", tmp_path)
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('SizeZ="6"', 'SizeZ="7"'))
    with pytest.raises(UserError, match="should have 7"):
        open_volume(str(path))


def test_an_ome_tiff_whose_header_leaves_out_a_section(tmp_path):
    path = written("ome_tiff", tmp_path)
    header = tifffile.tiffcomment(path).replace('PlaneCount="6"', 'PlaneCount="5"')
    tifffile.tiffcomment(path, header)
    with pytest.raises(UserError, match="lacks some of the 6 sections"):
        open_volume(str(path))


def test_sources_of_hdf5_that_exist_but_lack_the_voxels(tmp_path):
    virtual = str(written("hdf5_virtual", tmp_path))
    for name, array, message in [("w", VOXELS[3], "no dataset 'v'"), ("v", VOXELS[3, 1:], "shape")]:
        (tmp_path / "part3.h5").unlink()
        write_hdf5(tmp_path / "part3.h5", array, name)
        with pytest.raises(UserError, match=f"takes voxels from .*part3.h5.*{message}"):
            open_volume(virtual)
    external = str(written("hdf5_external", tmp_path))
    os.truncate(tmp_path / "voxels.raw", 400)
    with pytest.raises(UserError, match="cut short: 400 of 480 bytes"):
        open_volume(external)


@pytest.mark.parametrize("chunks", [None, (2, 2, 2)])
def test_hdf5_needs_one_written_voxel(tmp_path, chunks):
    with h5py.File(path := tmp_path / "v.h5", "w") as file:
        file.create_dataset("empty", VOXELS.shape, "u1", chunks=chunks)
        file.create_dataset("sparse", VOXELS.shape, "u1", chunks=chunks)[5, 7, 9] = 3
    assert read(f"{path}:sparse").sum() == 3
    with pytest.raises(UserError, match="no voxel was written"):
        open_volume(f"{path}:empty")


def test_chunks_that_a_writer_left_out_read_as_the_fill_value(tmp_path):
    zarr.create_array(tmp_path, shape=(4, 4, 4), chunks=(2, 2, 2), dtype="u1", fill_value=9)[3] = 1
    assert read(tmp_path)[:, 0, 0].tolist() == [9, 9, 9, 1]


def test_chunks_under_other_names_than_the_header_gives(tmp_path):
    path = written("zarr3_with_flat_keys", tmp_path)
    (path / "c.0.0.0").rename(path / "0.0.0")
    with pytest.raises(UserError, match=r"only files such as 0\.0\.0"):
        read(path)
    (path / "c.0.0.0").symlink_to("../annex/objects/1")
    with pytest.raises(UserError, match=r"link to \.\./annex/objects/1, which is missing"):
        read(path)
    write_precomputed(tmp_path / "moved", VOXELS)
    info = json.loads((tmp_path / "moved/info").read_text())
    for offset, message in [([1, 0, 0], "where its `info` calls for"), ([40, 0, 0], "only files")]:
        info["scales"][0]["voxel_offset"] = offset
        (tmp_path / "moved/info").write_text(json.dumps(info))
        with pytest.raises(UserError, match=message):
            read(tmp_path / "moved")


def test_two_files_for_one_section(tmp_path):
    path = written("png_sections", tmp_path)
    shutil.copy(path / "z8.png", path / "z08.png")
    with pytest.raises(UserError, match="have the same number"):
        read(path)


def test_our_own_volume_may_be_blank_unless_it_was_written_with_chunks(tmp_path):
    zarrs.create_sharded_array(tmp_path / "labels", (2, 3, 4), "uint64", (2, 3, 4), {})
    zarrs.mark_zarr_group(tmp_path, {"files": json.dumps({"labels": 1})})
    assert read(f"{tmp_path}:labels").tolist() == np.zeros((2, 3, 4)).tolist()
    zarrs.mark_zarr_group(tmp_path, {"files": json.dumps({"labels": 2})})
    with pytest.raises(UserError, match="holds no chunks"):
        read(f"{tmp_path}:labels")
