"""From labels to a segmentation with `init`, and no setting of one's own."""

import contextlib
import json

import numpy as np
import pytest
import zarr
from saved_models import in_blocks
from support import Project, ffnflow, in_process, write_volume

from ffnflow.artifacts.models import read_card
from ffnflow.errors import UserError
from ffnflow.geometry import Box
from ffnflow.metrics.overlaps import Overlaps, segmentation_scores
from ffnflow.models import dense
from ffnflow.sampling.phantom import packed_neurites
from ffnflow.settings.volumes import box_in
from ffnflow.settings.yaml_files import read_yaml
from ffnflow.sizing import starter
from ffnflow.sizing.pace import Pace


def voi(truth, segments):
    return segmentation_scores(Overlaps.of(truth, segments).counts())["voi"]


@pytest.fixture(scope="module")
def _finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    image, labels = packed_neurites((96, 80, 72), np.random.default_rng(3))
    volume = write_volume(folder / "my #1 'volume'.h5", raw=image, labels=labels)
    files = f"--image={volume.name}:raw", f"--labels={volume.name}:labels"
    said = ffnflow("init", "new", *files, "--minutes=600", "--no-starter", cwd=folder)
    assert "minutes on this machine" in said
    project = Project(folder / "new", "")
    project.config = read_yaml(project.folder / "config.yaml")
    project.set_run("neurons", steps=200, workers=1).update()
    return project, volume, labels


def test_the_defaults_segment_well_at_the_probability_of_a_half(_finished):
    project = _finished[0]
    scores = project.summary()["neurons"]["validation"]
    assert scores["voi"] < 0.4 * scores["baseline_voi"] and scores["threshold"] == 0.5
    assert read_card(project.path("model", "neurons")).trees_in_use
    assert "gradient-boosted trees" in (project.folder / "results/report.html").read_text()


def test_blocks_merge_by_the_learnt_score_too(_finished, tmp_path):
    project, volume, labels = _finished
    model, box = project.path("model", "neurons"), {"box": "48:,:,:", "flips": 1}
    whole = in_blocks(model, volume, tmp_path / "whole.zarr", **box)
    blocks = in_blocks(model, volume, tmp_path / "blocks.zarr", block=(48, 40, 40), **box)
    by_mean = in_blocks(model, volume, tmp_path / "mean.zarr", merge="mean", **box)
    assert voi(labels[48:], blocks["labels"]) < voi(labels[48:], whole["labels"]) + 0.1
    assert (by_mean["fragments"] == whole["fragments"]).all()
    stored = zarr.open_group(tmp_path / "blocks.zarr", mode="r")
    assert (stored["bodies"][:, 0] == np.bincount(blocks["fragments"].astype(int).flat)[1:]).all()
    assert (stored["edge_histograms"][:].sum(axis=1) == stored["edge_counts"][:]).all()
    assert np.median(by_mean["merge_scores"]) < 0.99 < np.median(blocks["merge_scores"])


def test_a_new_threshold_and_an_adopted_model_learn_nothing_again(_finished, tmp_path, monkeypatch):
    project = _finished[0].copied_to(tmp_path / "copy")
    trees = read_card(project.path("model", "neurons")).trees
    with monkeypatch.context() as patch:
        patch.setattr(dense, "saved_network", None)
        project.set(segmentation__threshold=0.9).do("evaluate_model")
    project.set(
        runs={"again": {"task": "affinity", "steps": 0, "init_from": "results/runs/neurons/model"}}
    )
    project.do("choose_held_out", "adopt_model", "evaluate_model")
    assert read_card(project.path("model", "again")).trees == trees


def test_check_names_the_network_and_the_time(_finished):
    said = _finished[0].command("check")
    assert "neurons: the compact network, with cells of 2×2×2 voxels" in said
    assert "minutes on this machine" in said


@pytest.fixture
def init(tmp_path, monkeypatch):
    """On a machine that needs two minutes, and a tenth of a second for each step."""
    monkeypatch.setattr(starter, "pace_here", lambda _: Pace(0.1, 120))

    def config_for(labels, resolution=(10, 10, 10), **options):
        volume = write_volume(
            tmp_path / "v.h5", resolution, raw=np.ones_like(labels, "u1"), ids=labels
        )
        with contextlib.chdir(tmp_path):
            in_process("init", "new", image="v.h5:raw", labels=f"{volume}:ids", **options)
        return read_yaml(tmp_path / "new/config.yaml")

    return config_for


def test_sparse_labels_are_split_where_they_lie(init):
    labels = np.zeros((40, 300, 100), np.uint32)
    labels[:, 100:250, 20:30], labels[:, 100:250, 70:80] = 7, 9
    config = init(labels, minutes=12)
    boxes = [box_in(row["box"], labels.shape) for row in config["volumes"]]
    assert boxes == [Box((0, 100, 20), (40, 220, 80)), Box((0, 220, 20), (40, 250, 80))]
    run = config["runs"]["neurons"]
    assert run["steps"] == 6000


@pytest.mark.parametrize("axis", range(3))
def test_whole_painted_sections_are_held_out_with_image_on_both_sides(init, axis):
    labels = np.zeros((260, 100, 100), np.uint8)
    labels[[50, 80, 110, 140, 170]] = 1 + np.arange(100) // 10
    labels = np.moveaxis(labels, 0, axis)
    boxes = [box_in(row["box"], labels.shape) for row in init(labels)["volumes"]]
    whole = Box.of_shape(labels.shape)
    assert boxes == [whole.planes(axis, 14, 155), whole.planes(axis, 156, 207)]


def test_an_ffn_is_not_set_up_for_painted_sections(init):
    labels = np.zeros((100, 200, 250), np.uint8)
    labels[50] = 1 + np.arange(250) // 10
    with pytest.raises(UserError, match="an FFN needs neurons in 3-D"):
        init(labels, task="ffn")


def test_a_single_painted_section_is_split_in_its_plane(init):
    labels = np.zeros((100, 200, 250), np.uint8)
    labels[50] = 1 + np.arange(250) // 10
    boxes = [row["box"] for row in init(labels)["volumes"]]
    assert boxes == ["14:87,0:200,0:200", "14:87,0:200,200:250"]


@pytest.mark.parametrize(
    ("resolution", "init_from"),
    [((8, 8, 8), "starter"), ((40, 4, 4), "starter"), ((20, 20, 20), None)],
)
def test_the_starter_serves_voxels_like_its_own(init, resolution, init_from):
    config = init(np.ones((30, 60, 200), "u1"), resolution)
    assert config["runs"]["neurons"].get("init_from") == init_from


def bricks(shape, side):
    return np.ravel_multi_index(tuple(np.indices(shape) // side), shape) + 1


@pytest.mark.parametrize(
    ("resolution", "side", "cell"),
    [((10, 10, 10), 20, None), ((10, 10, 10), 5, [1, 1, 1]), ((400, 400, 400), 50, [2, 2, 2])],
)
def test_the_cell_follows_objects_that_are_unlike_neurites(init, resolution, side, cell):
    run = init(bricks((105, 105, 135), side), resolution)["runs"]["neurons"]
    assert run.get("model", {}).get("cell") == cell
    assert ("init_from" in run) == (cell is None)


@pytest.mark.parametrize(("thick", "thin"), [(1, 2), (2, 0)])
def test_the_cell_of_a_mask_follows_its_thinnest_class(init, thick, thin):
    labels = np.full((20, 200, 260), thick, np.uint8)
    labels[:, 100:, ::13] = thin
    run = init(labels, (40, 8, 8), task="mask")["runs"]["classes"]
    assert run["model"] == {"num_classes": 3, "cell": [1, 1, 1]}


def test_the_cell_of_a_single_section_is_flat(init):
    run = init(bricks((1, 900, 1000), 100))["runs"]["neurons"]
    assert run["model"]["cell"] == [1, 4, 4]


@pytest.mark.parametrize(
    ("shape", "minutes", "is_wide"),
    [((100, 200, 210), 100, True), ((100, 200, 210), 10, False), ((40, 200, 210), 100, False)],
)
def test_many_steps_on_many_labels_get_a_wider_network(init, shape, minutes, is_wide):
    run = init(np.ones(shape, "u1"), minutes=minutes)["runs"]["neurons"]
    assert run.get("model") == ({"channels": [64, 96, 128]} if is_wide else None)
    assert ("init_from" in run) != is_wide


def test_a_narrowed_validation_box_keeps_its_labels(init, monkeypatch):
    monkeypatch.setattr(starter, "_LEAST_HELD_OUT", 100_000)
    monkeypatch.setattr(starter, "_HELD_OUT_A_MINUTE", 0)
    labels = np.zeros((30, 400, 300), np.uint8)
    labels[:, :150, :60], labels[:, 360:, 240:] = 1, 2
    held_out = box_in(init(labels)["volumes"][1]["box"], labels.shape)
    assert held_out.shape[2] < 300 and labels[held_out.slices].any()


def test_masks_get_their_classes_and_a_gpu_its_loaders(init):
    labels = bricks((2, 200, 300), 25) % 4
    config = init(labels, None, task="mask", voxel_size=(50, 5, 5), profile="slurm")
    run = config["runs"]["classes"]
    assert run["model"] == {"num_classes": 4} and run["backend"]["loaders"] > 1
    assert json.dumps(config).count('"voxel_size": [50.0, 5.0, 5.0]') == 2


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (np.ones((20, 20, 20), "u1"), {}, "too little to split .* at least 16,000, .* 16×16×32"),
        (np.eye(200, dtype="u1")[None], {}, "The labels have 200 voxels .* too little"),
        (np.full((40, 40, 40), 255), {"task": "mask"}, "Save the mask as 0 and 1"),
        (np.zeros((40, 40, 40), "u1"), {}, "no labelled voxel"),
        (np.ones((40, 40, 40), "u1"), {"minutes": 2}, "too short .* Give at least 3"),
        (np.ones((40, 40, 40), "u1"), {"minutes": "nan"}, "give a number above 0"),
        (np.ones((40, 40, 40), "u1"), {"resolution": None}, "Give --voxel-size"),
        (np.full((40, 40, 40), 999), {"task": "mask"}, "classes from 0 to 254, .* has 999"),
    ],
)
def test_what_cannot_work_gets_one_line_and_no_folder(init, tmp_path, labels, options, message):
    with pytest.raises(UserError, match=message):
        init(labels, **options)
    assert not (tmp_path / "new").exists()
