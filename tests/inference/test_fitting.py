"""A model fits itself to a volume's grey values and voxel size, and leaves blank space alone."""

import itertools
import shutil

import h5py
import numpy as np
import pytest
from saved_models import edge_finder, region_grower
from scipy import ndimage
from support import PREPARE, Project, in_process, write_volume

from ffnflow.artifacts.segmentations import read_graph
from ffnflow.artifacts.statistics import measure
from ffnflow.errors import UserError
from ffnflow.evaluation.score import score
from ffnflow.geometry import Box, vec3
from ffnflow.inference.resampling import Resampling
from ffnflow.settings.cards import Normalisation, Scale
from ffnflow.tasks.provenance import as_trained_on
from ffnflow.volumes.blank import SIDE, blank_in
from ffnflow.volumes.grey import Grey, fitted_scale, grey_around
from ffnflow.volumes.volume import open_volume, read_mirrored

FLOODING = {"seeds": "per_section", "min_segment_size": 30, "split_bias": False}
FLOODING |= {"move_threshold": 0.6}


def random_box(rng, whole):
    ends = [np.sort(rng.choice(n + 1, 2, replace=False)) for n in whole.shape]
    return Box(*map(vec3, zip(*ends, strict=True))).shift(whole.start)


def blank_by_trying_every_square(image):
    blank, (_, height, width) = np.zeros(image.shape, bool), image.shape
    for y, x in itertools.product(range(1 - SIDE, height), range(1 - SIDE, width)):
        at = np.s_[:, max(y, 0) : y + SIDE, max(x, 0) : x + SIDE]
        if SIDE in image[at].shape[1:]:
            blank[at] |= np.ptp(image[at], axis=(1, 2), keepdims=True) == 0
    return blank


@pytest.mark.parametrize("seed", range(12))
def test_blank_space_is_found_in_any_box(seed):
    rng = np.random.default_rng(seed)
    whole = Box.of_shape((3, *rng.integers(18, 70, 2)))
    image = rng.integers(256, size=whole.shape, dtype=np.uint8)
    for value in (0, 255, 130, 0):
        image[(random_box(rng, whole).grow((0, 6, 6)) & whole).slices] = value
    expected = blank_by_trying_every_square(image)
    for box in (whole, *(random_box(rng, whole) for _ in range(8))):
        assert (blank_in(lambda at: image[at.slices], whole, box) == expected[box.slices]).all()


@pytest.mark.parametrize("seed", range(6))
def test_resampling_takes_the_mean_or_interpolates(seed):
    rng = np.random.default_rng(seed)
    source = Box.of_shape(rng.integers(3, 50, 3)).shift((5, 2, 7))
    target, image = Box.of_shape(rng.integers(3, 50, 3)), rng.random(source.shape, np.float32)
    expected = ids = image
    for axis, (old, new) in enumerate(zip(source.shape, target.shape, strict=True)):
        ids = ids.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
        if new < old:  # both sizes are whole numbers of these finer voxels
            finer = np.split(expected.repeat(new, axis), new, axis)
            expected = np.stack([part.mean(axis) for part in finer], axis)
        else:
            zoom = np.where(np.arange(3) == axis, new / old, 1)
            expected = ndimage.zoom(expected, zoom, order=1, mode="reflect", grid_mode=True)

    def read(box):
        return read_mirrored(lambda at: image[at.slices_in(source)], source, box)[..., None]

    box, resampling = random_box(rng, target), Resampling(source, target)
    found = resampling.averaged(read, box)[..., 0]
    np.testing.assert_allclose(found, expected[box.slices], atol=1e-5)
    assert (resampling.nearest(read, box)[..., 0] == ids[box.slices]).all()


def test_a_little_tissue_in_a_large_blank_volume_is_found_and_measured_alone(tmp_path):
    tissue = np.random.default_rng(0).normal(900, 70, (2, 60, 50)).astype(np.uint16)
    with h5py.File(tmp_path / "em.h5", "w") as file:
        image = file.create_dataset("raw", (2, 2100, 1900), "u2", chunks=True, fillvalue=65535)
        image[:, 1500:1560, 3:53] = tissue
    volume = open_volume(str(tmp_path / "em.h5"))
    grey = grey_around(volume, volume.box).tissue
    assert (grey.mean, grey.stddev) == pytest.approx((tissue.mean(), tissue.std()), rel=1e-5)


@pytest.mark.parametrize(
    ("model", "grey", "expected"),
    [
        ({"mean": 130.217, "stddev": 33.4261}, (132, 33), (130.217, 33.4261)),
        ({"mean": 130.217, "stddev": 33.4261}, (150, 40), (150, 40)),
        ({"mean": 128, "stddev": 33}, (150, 40), (128, 33)),  # typed, and perhaps for this volume
        ({"mean": 128, "stddev": 33}, (182, 13), (182, 13)),
        ({"mean": 0, "stddev": 255}, (140, 35), (0, 255)),
        ({"mean": 0, "stddev": 255}, (127.5 * 256, 42.5 * 256), (0, 255 * 256)),
        ({"mean": 127.5, "stddev": 127.5}, (147, 36), (127.5, 127.5)),
        ({"mean": 0.5, "stddev": 0.5}, (0.57, 0.14), (0.5, 0.5)),
        ({"mean": 0, "stddev": 1}, (0.5, 0.15), (0, 1)),
        ({"mean": 0, "stddev": 255, "grey": {"mean": 90, "stddev": 20}}, (55, 10), (10, 127.5)),
    ],
)
def test_the_network_sees_what_it_saw_in_training(model, grey, expected):
    own = Scale(mean=grey[0], stddev=grey[1])
    measured = Grey(tissue=own, overall=own, tissue_voxels=1, voxels=1)
    scale = fitted_scale(measured, Normalisation(**model, per_volume=False))
    assert (scale.mean, scale.stddev) == expected


@pytest.mark.parametrize("per_volume", [False, True])
def test_a_model_that_measured_the_margins_of_its_volume_keeps_that_scale(per_volume):
    tissue, overall = Scale(mean=147.6, stddev=36.3), Scale(mean=101.412, stddev=74.7123)
    grey = Grey(tissue=tissue, overall=overall, tissue_voxels=69, voxels=100)
    old = Normalisation(**overall.model_dump(), per_volume=per_volume)
    assert fitted_scale(grey, old) == overall
    assert fitted_scale(grey.model_copy(update={"overall": tissue}), old) == tissue


@pytest.fixture(scope="module")
def models(tmp_path_factory, tissue):
    folder = tmp_path_factory.mktemp("models")
    masks = Project(folder / "masks", tissue).with_mask_run(tissue)
    masks.set_run(steps=40, optimizer__learning_rate=0.03).set(evaluation__patches=1)
    masks.do(*PREPARE, "train_model", "evaluate_model")
    shutil.copytree(masks.path("model"), folder / "mask")
    edge_finder(folder / "affinity")
    region_grower(folder / "ffn")
    return folder


@pytest.fixture(params=["affinity", "affinity in blocks", "ffn", "mask"])
def apply(request, models, neurites, tissue, tmp_path):
    """Applies the model to a changed copy of the volume that it is made for."""
    task, numbers = request.param.split()[0], itertools.count()
    with h5py.File(tissue if task == "mask" else neurites) as file:
        raw = file["raw"][48:] if task == "ffn" else file["raw"][:]
    settings = {"ffn": FLOODING, "affinity in blocks": {"block": (28, 20, 25)}}.get(request.param)

    def call(change=lambda raw: raw, resolution=(10, 10, 10), **options):
        image = write_volume(tmp_path / f"{next(numbers)}.h5", resolution, raw=change(raw))
        command, output = "predict" if task == "mask" else "segment", image.with_suffix(".zarr")
        in_process(command, models / task, image, output, **(settings or {}), **options)
        volume = open_volume(str(output))
        assert volume.voxel_size == resolution
        return volume.read(volume.box)

    return call


def agreement(ours, theirs):
    """The share of voxels in the best match of their segment, in the worse direction."""
    table = np.zeros((int(ours.max()) + 1, int(theirs.max()) + 1))
    np.add.at(table, (ours, theirs), 1)
    return min(table.max(0).sum(), table.max(1).sum()) / ours.size


def test_other_grey_values_voxels_and_margins_give_the_same_result(apply, caplog):
    expected = apply()
    assert len(np.unique(expected)) > 2
    assert agreement(apply(lambda raw: raw * 0.4 + 130), expected) > 0.999
    with caplog.at_level("INFO", "ffnflow"):
        finer = apply(lambda raw: (raw * np.uint16(257)).repeat(2, 1).repeat(2, 2), (10, 5, 5))
    assert "to the model's, and voxels of 10×5×5 nm, resampled to 10×10×10 and back" in caplog.text
    assert agreement(finer, expected.repeat(2, 1).repeat(2, 2)) > 0.97

    margins = (0, 0), (3, 0), (0, 60)
    framed = apply(lambda raw: np.pad(raw * 0.4 + 130, margins, constant_values=255))
    assert not framed[:, :3].any() and not framed[:, :, -60:].any()
    assert agreement(framed[:, 3:, :-60], expected) > 0.85  # the network sees the margins


def test_volumes_of_other_contrast_or_with_margins_train_alike(project, neurites):
    with h5py.File(neurites) as file:
        raw, labels = file["raw"][:], file["labels"][:]
    margins = (0, 0), (0, 0), (0, 30)
    arrays = {"raw": np.pad(raw * np.uint16(100), margins), "labels": np.pad(labels, margins)}
    other = write_volume(project.folder / "other.h5", **arrays)
    row = {"name": "c", "role": "train", "image": f"{other}:raw", "labels": f"{other}:labels"}
    project.config["volumes"].append(row | {"box": "0:30,:,:"})
    run = project.with_affinity_run().plan().runs["tiny"].task.run
    sources = [project.plan().headers[name].row.source() for name in "ac"]
    seen, _ = as_trained_on(run, list(map(measure, sources)), None)
    ours, theirs = (one.open().channels(Box.of_shape((30, 36, 40))) for one in seen)
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert ours.std() == pytest.approx(1, abs=0.05)


def test_a_margin_stays_blank_when_it_is_equalised(tmp_path):
    image = np.random.default_rng(0).integers(256, size=(1, 300, 280), dtype=np.uint8)
    image[:, :, :90] = 200
    volume = open_volume(f"{write_volume(tmp_path / 'em.h5', raw=image)}[equalise]")
    assert blank_in(volume.read, volume.box, volume.box)[:, :, :90].all()


@pytest.fixture
def segment(models, tmp_path):
    def call(image, resolution=(10, 10, 10), **options):
        if not (path := tmp_path / "em.h5").exists():
            write_volume(path, resolution, raw=image)
        in_process("segment", models / "affinity", path, tmp_path / "out.h5", **options)
        with h5py.File(tmp_path / "out.h5") as file:
            return file["labels"][:]

    return call


@pytest.mark.parametrize("options", [{}, {"block": 32}, {"block": (24, 24, 80)}])
@pytest.mark.parametrize("noise", [0, 3])
def test_dark_space_joins_nothing(segment, options, noise):
    image = np.random.default_rng(0).normal(20, noise, (24, 24, 160)).astype(np.uint8)
    cubes = np.s_[4:20, 4:20, 4:20], np.s_[4:20, 4:20, 140:156]
    for cube in cubes:
        image[cube] = 200
    labels = segment(image, threshold=1, mean=0, stddev=12, **options)
    first, second = (np.unique(labels[cube]) for cube in cubes)
    assert first.all() and second.all() and not set(first) & set(second)
    assert noise or ((labels == 0) == (image == 20)).all()


def test_a_coarser_volume_takes_a_new_threshold_and_places_its_edges(segment, neurites, tmp_path):
    with h5py.File(neurites) as file:
        image = file["raw"][::2, :, :]
    options = {"resolution": (20, 10, 10), "block": 30, "box": "3:,5:,:"}
    fine = segment(image, threshold=1, **options)
    assert (
        fine.shape == (25, 31, 40) and segment(image, threshold=0.05, **options).max() < fine.max()
    )
    graph = read_graph(tmp_path / "out.h5")
    at_edges = graph.fragments[tuple(graph.edge_positions.T)]
    assert (graph.edges == at_edges[:, None]).any(axis=1).mean() > 0.8  # or a voxel beside them


@pytest.mark.parametrize("options", [{}, {"block": (21, 36, 40)}])
@pytest.mark.parametrize(("lost", "is_bridged"), [(1, True), (2, True), (3, False)])
def test_neurons_pass_a_lost_section_but_no_gap(segment, neurites, options, lost, is_bridged):
    with h5py.File(neurites) as file:
        image = file["raw"][:]
    image[20 : 20 + lost] = 255
    labels = segment(image, **options)
    assert not labels[20 : 20 + lost].any() and labels[19].all()
    assert bool(set(labels[19].flat) & set(labels[20 + lost].flat)) == is_bridged


def test_a_slip_of_units_is_refused(segment):
    with pytest.raises(UserError, match=r"voxels of 1000×1000×1000 nm.*slip of units"):
        segment(np.zeros((4, 5, 6), np.uint8), resolution=(1000, 1000, 1000))


def test_a_voxel_size_of_one_is_no_reason_to_resample(segment, neurites, tmp_path):
    with h5py.File(neurites) as file:
        labels = segment(file["raw"][:], resolution=(1, 1, 1))
    assert (labels == segment(None, voxel_size=10, overwrite=True)).all()


def test_even_areas_are_tissue_on_request(models, tmp_path):
    image = np.full((4, 30, 61), 200, np.uint8)
    image[:, :, 30] = 0
    path, output = write_volume(tmp_path / "em.h5", raw=image), tmp_path / "out.h5"
    in_process("segment", models / "affinity", f"{path}[blank=none]", output, mean=0, stddev=12)
    with h5py.File(output) as file:
        assert file["labels"][:].all() and len(np.unique(file["labels"][:, :, :29])) == 1


def test_a_result_pairs_with_labels_as_its_image_did(segment, neurites, tmp_path):
    with h5py.File(neurites) as file:
        truth = write_volume(tmp_path / "truth.h5", labels=segment(file["raw"][:]))
    with h5py.File(truth, "a") as file:
        file["labels"].attrs["offset"] = (60, 60, 60)
    assert score(str(truth), str(tmp_path / "out.h5"), "segment")["voi_split"] == 0


def test_a_staged_image_of_one_section_opens(project):
    image = np.random.default_rng(0).integers(256, size=(40, 50), dtype=np.uint8)
    path = write_volume(project.folder / "flat.h5", (8, 8), raw=image)
    project.config["volumes"].append({"name": "c", "role": "predict", "image": f"{path}[equalise]"})
    project.do("stage_volume")
    assert open_volume(f"{project.folder}/results/staged/c.zarr:image").voxel_size == (8, 8, 8)
