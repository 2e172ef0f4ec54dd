"""One volume, as each of the field's tools saves it."""

import gzip
import json
import os

import h5py
import hdf5plugin
import numpy as np
import pytest
import tensorstore
import tifffile
import zarr
from cloudvolume import CloudVolume
from PIL import Image
from placed_forms import describe, write_hdf5, write_imagej, write_n5
from support import PREPARE, Project, assert_same_arrays, planned_rules, write_volume

from ffnflow.artifacts.models import read_card
from ffnflow.artifacts.statistics import VolumeStatistics
from ffnflow.errors import UserError
from ffnflow.geometry import Box
from ffnflow.inference.image import Image as ModelImage
from ffnflow.settings.volumes import VolumeSource
from ffnflow.tasks.ffn.stream import CanvasStream
from ffnflow.training.examples import Examples, Slots
from ffnflow.training.records import ShardedRecords
from ffnflow.volumes.labelled import LabelledVolume, check_labels
from ffnflow.volumes.volume import open_volume

SIZE = (30, 6, 8)
VOXELS = np.random.default_rng(0).integers(256, size=(12, 8, 10), dtype=np.uint8)
WRITERS = {}


def writer(suffix="", states_size=True):
    def register(write):
        WRITERS[write.__name__] = write, suffix, states_size

    return register


@writer(".h5")
def blosc(path, array):
    with h5py.File(path, "w") as file:
        file.create_dataset("v", data=array, **hdf5plugin.Blosc()).attrs["resolution"] = SIZE


@writer(".h5")
def ilastik(path, array):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("exported_data", data=array.T[None, ..., None])
        dataset.attrs["axistags"] = json.dumps({"axes": [{"key": key} for key in "txyzc"]})
        dataset.attrs["element_size_um"] = np.float32(SIZE) / np.float32(1000)


@writer(".h5")
def floats_with_a_channel(path, array):
    write_volume(path, SIZE, v=array[..., None].astype("f4"))


@writer(".zarr")
def zarr2(path, array):
    zarr.create_array(path, data=array, zarr_format=2).attrs["voxel_size"] = SIZE


@writer(".zarr")
def zarr3_xyz(path, array):
    stored = zarr.create_array(path, data=array.T, dimension_names=list("xyz"))
    stored.attrs["resolution"] = SIZE[::-1]


@writer(".ome.zarr")
def ome(path, array):
    group, levels = zarr.open_group(path, mode="w", zarr_format=2), []
    for n in (1, 2):
        group.create_array(f"l{n}", data=array[None, None, :, ::n, ::n])
        scale = {"type": "scale", "scale": [1, 1, 0.03, 0.006 * n, 0.008 * n]}
        levels.append({"path": f"l{n}", "coordinateTransformations": [scale]})
    axes = [{"name": "t"}, {"name": "c"}, *({"name": n, "unit": "micrometer"} for n in "zyx")]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": levels}]


@writer(".n5")
def n5(path, array):
    for n in (1, 2):
        spec = {"driver": "n5", "kvstore": f"file://{path}/setup0/s{n - 1}"}
        spec["metadata"] = {"downsamplingFactors": [n, n, 1]}
        xyz = array[:, ::n, ::n].T
        stored = tensorstore.open(spec, create=True, shape=xyz.shape, dtype=xyz.dtype).result()
        stored.write(xyz).result()
    (path / "attributes.json").write_text('{"n5": "2.0.0"}')
    size = {"pixelResolution": {"dimensions": SIZE[::-1], "unit": "nm"}}
    (path / "setup0/attributes.json").write_text(json.dumps(size))


def cloudvolume(path, array, **options):
    xyz = np.asfortranarray(array.T)
    CloudVolume.from_numpy(xyz, f"file://{path}", SIZE[::-1], progress=False, **options)


@writer()
def precomputed(path, array):
    cloudvolume(path, array, compress=False)


@writer(".tif")
def fiji(path, array):
    size = {"spacing": 0.03, "unit": "micron", "axes": "ZYX"}
    tifffile.imwrite(path, array, imagej=True, resolution=(1 / 0.008, 1 / 0.006), metadata=size)


@writer(".ome.tif")
def ome_tiff(path, array):
    size = {f"PhysicalSize{axis}": n / 1000 for axis, n in zip("ZYX", SIZE, strict=True)}
    tifffile.imwrite(path, array, compression="lzw", metadata={"axes": "ZYX", **size})


@writer(".tiff", states_size=False)
def appended_pages(path, array):
    for section in array:
        tifffile.imwrite(path, section, append=True)


@writer(states_size=False)
def pngs(path, array):
    path.mkdir()
    (path / "Thumbs.db").touch(), (path / "._1.png").touch()
    for z, section in enumerate(array):
        image = Image.fromarray(section)
        (image.convert("RGB") if array.dtype == "u1" else image).save(path / f"z {z + 1}.png")


@writer(states_size=False)
def tiffs(path, array):
    path.mkdir()
    for z, section in enumerate(array):
        tifffile.imwrite(path / f"{z}.TIF", section)


def save(form, path, array):
    write, suffix, _ = WRITERS[form]
    write(path := path.with_name(path.name + suffix), array)
    return path


def read(reference):
    volume = open_volume(str(reference))
    return volume.read(volume.box)


@pytest.mark.parametrize("form", WRITERS)
def test_a_box_and_the_voxel_size(tmp_path, form):
    volume = open_volume(str(save(form, tmp_path / "it's 1:2", VOXELS)))
    assert volume.shape == VOXELS.shape and not volume.notes
    assert volume.voxel_size == (SIZE if WRITERS[form][2] else None)
    np.testing.assert_array_equal(volume.read(Box((1, 2, 3), (11, 7, 9))), VOXELS[1:11, 2:7, 3:9])


def partitions_and_batch(folder, form, neurites):
    project = Project(folder, neurites)
    del project.config["volumes"][1]
    with h5py.File(neurites) as file:
        arrays = {"image": file["raw"][:], "labels": file["labels"][:].astype(np.uint16)}
    for key, array in arrays.items():
        project.set(**{f"volumes__0__{key}": str(save(form, folder / key, array))})
    project.set(volumes__0__voxel_size=SIZE).do("stage_volume", *PREPARE)
    [partitions] = folder.glob("results/partitions/*")
    [manifest] = folder.glob("results/coordinates/*/manifest.json")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        volumes = {"a": VolumeStatistics.read(folder / "results/volumes/a.json").open()}
        examples = Examples(volumes, ShardedRecords.of_manifest(manifest, 1))
        stream = CanvasStream(
            project.plan().runs["tiny"].task.run, examples, Slots(4), training=True
        )
        batch = stream.next()._asdict()
    stream.close()
    return {"partitions": read(partitions), **batch}


@pytest.fixture(scope="module")
def expected(tmp_path_factory, neurites):
    return partitions_and_batch(tmp_path_factory.mktemp("plain"), "zarr2", neurites)


@pytest.mark.parametrize("form", WRITERS)
def test_partitions_and_batches_are_identical(tmp_path, neurites, expected, form):
    assert_same_arrays(partitions_and_batch(tmp_path, form, neurites), expected)
    is_slow = form in ("ome_tiff", "appended_pages", "pngs", "tiffs")
    assert (tmp_path / "results/staged").exists() == is_slow


@pytest.mark.parametrize("form", ["ome", "n5"])
def test_scale_picks_a_level(project, form):
    path = save(form, project.folder / "v", VOXELS)
    row = {"name": "new", "role": "predict", "image": str(path), "scale": 1}
    project.config["volumes"].append(row)
    header = project.plan().headers["new"]
    assert header.voxel_size == (30, 12, 16)
    assert (read(header.row.image) == VOXELS[:, ::2, ::2]).all()
    with pytest.raises(UserError, match=r"no scale 2\. Its scales are 0 to 1"):
        project.set(volumes__2__scale=2).plan()


def test_precomputed_offsets_place_the_labels(tmp_path):
    cloudvolume(tmp_path / "em", VOXELS, compress=False, voxel_offset=(100, 200, 300))
    cloudvolume(tmp_path / "ids", VOXELS[1:, 2:, 3:], compress=False, voxel_offset=(103, 202, 301))
    source = VolumeSource(name="v", image=str(tmp_path / "em"), labels=str(tmp_path / "ids"))
    volume = LabelledVolume(source)
    assert (volume.image(volume.label_box) == volume.labels(volume.label_box)).all()


def test_precomputed_chunks_that_would_read_as_zeros_are_refused(tmp_path):
    cloudvolume(tmp_path, VOXELS)
    with pytest.raises(UserError, match=r"are \.gz files.*gunzip"):
        read(tmp_path)
    [chunk] = tmp_path.glob("*/*.gz")
    chunk.with_suffix("").write_bytes(gzip.decompress(chunk.read_bytes()))
    chunk.unlink()
    assert (read(tmp_path) == VOXELS).all()
    chunk.with_suffix("").unlink()
    with pytest.raises(UserError, match="holds no chunks"):
        read(tmp_path)


def test_the_published_supervoxels_are_the_clean_labels(data, tmp_path):
    packed = data / "fib25/groundtruth_as_published.h5.gz"
    (path := tmp_path / "groundtruth.h5").write_bytes(gzip.decompress(packed.read_bytes()))
    assert (read(path) == read(data / "fib25/training_sample2.h5:labels")).all()
    assert "mapped to neurons" in open_volume(f"{path}:stack").notes[0]
    with pytest.raises(UserError, match="Unpack it first"):
        read(packed)


def test_sections_that_are_missing_stray_coloured_or_of_another_size(tmp_path):
    path = save("pngs", tmp_path / "v", VOXELS)
    (path / "z 5.png").unlink()
    with pytest.raises(UserError, match=r"z 6\.png follows z 4\.png"):
        read(path)
    for name, section, message in [
        ("z 5.png", np.stack([VOXELS[0], VOXELS[1], VOXELS[2]], -1), "channels that differ"),
        ("z 5.png", VOXELS[0, 1:], "z 5.png holds 7×10 uint8, but z 1.png 8×10×3"),
        ("overview.png", VOXELS[0], "several series"),
    ]:
        Image.fromarray(section).save(path / name)
        with pytest.raises(UserError, match=message):
            read(path)


def test_tiff_stacks_that_would_lose_sections_are_refused(tmp_path):
    for slab in np.split(VOXELS, 2):
        tifffile.imwrite(tmp_path / "slabs.tif", slab, append=True)
    with pytest.raises(UserError, match="holds 2 stacks"):
        read(tmp_path / "slabs.tif")
    os.truncate(path := save("fiji", tmp_path / "v", VOXELS), 800)
    with pytest.raises(UserError, match="cut short: it should have 12 images"):
        read(path)


def test_floats_that_may_have_been_rounded_are_no_labels(tmp_path):
    path = write_volume(tmp_path / "v.h5", v=VOXELS + np.float32(2**24))
    with pytest.raises(UserError, match="must be integers"):
        check_labels(open_volume(str(path)))


def test_sparse_colours_are_ids_and_no_image(tmp_path):
    ids = np.zeros((5, 300, 8), np.uint32)
    ids[4, 0, :4] = 1, 256, 65793, 2**24 - 1
    colours = np.stack([ids >> 16, ids >> 8, ids], axis=-1).astype(np.uint8)
    for z, section in enumerate(colours):
        Image.fromarray(section).save(tmp_path / f"{z}.png")
    volume = check_labels(open_volume(str(tmp_path)))
    np.testing.assert_array_equal(volume.read(volume.box), ids, strict=True)
    np.testing.assert_array_equal(read(f"{tmp_path}[2]"), colours[..., 2])
    with pytest.raises(UserError, match="is in colour"):
        volume.as_image()
    with pytest.raises(UserError, match="is in colour"):
        read(f"{tmp_path}[equalise]")
    with pytest.raises(UserError, match="channels that differ"):  # such as affinities
        read(write_hdf5(tmp_path / "v.h5", np.stack([VOXELS, VOXELS, ~VOXELS], axis=-1)))


@pytest.mark.parametrize(
    ("shape", "attributes", "expected"),
    [
        ((3, 8, 16, 24), {}, (8, 16, 24)),
        ((9, 4, 64, 64), {}, (4, 64, 64)),
        ((1, 16, 24, 3), {}, (1, 16, 24)),
        ((20, 16, 24, 9), {}, (20, 16, 24)),
        ((5, 64, 64, 9), {"image_origin": (0, 0, 0)}, (5, 64, 64)),
        ((5, 64, 64, 9), {"axis_names": list("czyx")}, (64, 64, 9)),
    ],
)
def test_which_of_four_axes_holds_the_channels(tmp_path, shape, attributes, expected):
    path = write_hdf5(tmp_path / "v.h5", np.ones(shape, "f4"), **attributes)
    assert open_volume(f"{path}[0]").shape == expected


def test_four_axes_that_could_be_either_are_refused(tmp_path):
    path = write_hdf5(tmp_path / "v.h5", np.ones((5, 64, 64, 9), "f4"))
    with pytest.raises(UserError, match=r"first or last.*axis_names"):
        open_volume(f"{path}[0]")


def test_imagej_omits_a_spacing_of_one(tmp_path):
    path = write_imagej(tmp_path / "v.tif", VOXELS, (1, 6, 8), "nm")
    assert open_volume(str(path)).voxel_size == (1, 6, 8)


def test_micrometres_without_their_unit_are_refused(tmp_path):
    write_n5(tmp_path / "s0", VOXELS)
    describe(tmp_path, resolution=[0.004, 0.004, 0.04])
    with pytest.raises(UserError, match=r"0\.04×0\.004×0\.004 nm, which cannot be.*units"):
        assert open_volume(str(tmp_path)).voxel_size
    describe(tmp_path, resolution=[0.004, 0.004, 0.04], units="um")
    assert open_volume(str(tmp_path)).voxel_size == (40, 4, 4)


def test_bad_sections_take_their_nearest_good_neighbour(tmp_path):
    path = write_volume(tmp_path / "v.h5", v=VOXELS)
    assert (
        read(f"{path}[bad=0 4, 5] [bad=8]") == VOXELS[[1, 1, 2, 3, 3, 6, 6, 7, 7, 9, 10, 11]]
    ).all()


def test_equalising_undoes_a_sections_contrast_and_the_model_remembers(project, neurites):
    raw = read(f"{neurites}:raw").astype(np.uint16)
    faded = write_volume(project.folder / "faded.h5", raw=raw * np.arange(1, 57)[:, None, None] + 9)
    assert (read(f"{faded}[equalise]") == read(f"{neurites}:raw[equalise]")).all()
    project.set(volumes__0__image=f"{faded}[equalise]")
    with pytest.raises(UserError, match=r"with \[equalise\]. Do the same to those of b"):
        project.plan()
    project.set(volumes__1__image=f"{faded}[equalise]").do("stage_volume").train()
    card = read_card(project.do("evaluate_model").path("model"))
    assert ModelImage(
        VolumeSource(name="a", image=str(faded)), card
    ).volume.image_volume.is_equalised


@pytest.mark.parametrize(
    ("form", "first"), [("tiffs", "stage_volume"), ("zarr2", "measure_volume")]
)
@pytest.mark.slow
def test_a_changed_section_or_chunk_reruns_what_depends_on_it(project, neurites, form, first):
    path = save(form, project.folder / "image", read(f"{neurites}:raw"))
    target = "results/volumes/a.json"
    project.set(volumes__0__image=str(path), volumes__0__offset=0).command("run", target)
    (path / ".DS_Store").touch()
    assert "Nothing to be done" in project.command("run", target, "-n")
    with min(path.glob("[!.]*"), key=os.path.getmtime).open("ab") as file:
        file.write(b"\0")  # in place, which leaves the folder's own time alone
    assert planned_rules(project.command("run", target, "-n")) == {first, "measure_volume"}
