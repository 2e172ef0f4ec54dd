"""What a run gets when it leaves everything open."""

import json
import shutil

import numpy as np
import pytest
from saved_models import edge_finder
from support import Project, write_volume

from ffnflow.errors import UserError
from ffnflow.settings import jobs


def project_of(folder, shape, voxel_size, **run):
    ones = np.ones(shape, np.uint8)
    project = Project(folder, write_volume(folder / "v.h5", voxel_size, raw=ones, labels=ones))
    del project.config["volumes"][1], project.config["volumes"][0]["box"]
    return project.set(runs={"tiny": {"task": "affinity", **run}})


def run_of(project):
    return project.plan().runs["tiny"].task.run


@pytest.mark.parametrize(
    ("shape", "voxel_size", "cell", "swapped", "turns"),
    [
        ((80, 90, 100), (8, 8, 8), (2, 2, 2), (0, 1, 2), False),
        ((30, 90, 100), (8, 8, 8), (2, 2, 2), (1, 2), False),
        ((30, 300, 300), (40, 4, 4), (1, 4, 4), (1, 2), True),
        ((5, 50, 70), (40, 4, 4), (1, 4, 4), (1, 2), False),
        ((30, 300, 300), (25, 9, 5), (1, 2, 4), (), False),
        ((1, 200, 200), (10, 10, 10), (1, 2, 2), (1, 2), True),
    ],
)
def test_the_network_suits_the_voxels_and_fits_the_volume(
    tmp_path, shape, voxel_size, cell, swapped, turns
):
    project = project_of(tmp_path, shape, voxel_size)
    run = run_of(project)
    assert (run.model.network, run.model.cell) == ("compact", cell)
    assert (run.augment.permute, bool(run.augment.elastic)) == (swapped, turns)
    assert (run.optimizer.name, run.segmentation.merge) == ("muon", "learnt")
    assert run_of(project.set_run(task="mask")).model.cell == cell


@pytest.mark.parametrize("task", ["affinity", "mask"])
@pytest.mark.parametrize(
    ("model", "network"),
    [
        ({}, "compact"),
        ({"fov": 44}, "compact"),
        ({"label_size": 8, "blocks": 2}, "compact"),
        ({"network": "unet"}, "unet"),
        ({"padding": "same"}, "unet"),
    ],
)
def test_a_job_gets_the_planned_network_and_only_the_compact_one_has_the_recipe(
    tmp_path, task, model, network
):
    plan = project_of(tmp_path, (80, 90, 100), (8, 8, 8), task=task, model=model).plan()
    job = plan.job("train_model", "tiny").job
    as_received = jobs.TrainJob.model_validate_json(json.dumps(job.changed()))
    assert as_received.run.model_dump() == job.run.model_dump()
    assert job.run.model.network == network
    assert job.run.optimizer.name == ("muon" if network == "compact" else "adam")


def test_the_users_keys_come_first_even_at_the_plain_default(tmp_path):
    given = {"optimizer": {"name": "adam"}, "augment": {"elastic": None}, "batch_size": 4}
    project = project_of(tmp_path, (30, 300, 300), (40, 4, 4), **given)
    run = run_of(project.set(segmentation__merge="mean").set_run(model__neighborhood="nearest"))
    assert (run.optimizer.name, run.batch_size, run.augment.elastic) == ("adam", 4, None)
    assert (run.segmentation.merge, run.model.outputs) == ("mean", 3)
    assert (run.loss.name, run.schedule.decay) == ("bce", "linear")


def test_a_default_never_leaves_a_training_behind(tmp_path, neurites):
    project = Project(tmp_path, neurites).with_affinity_run().set_run(steps=1).train()
    with pytest.raises(UserError, match=r"trained with 'unet'.*`network: unet` to keep"):
        project.set_run(model={}).plan()
    shutil.rmtree(project.path("checkpoints"))
    edge_finder(project.path("model"))
    with pytest.raises(UserError, match="trained with 'unet'"):
        project.plan()
    assert run_of(project.set_run(model__network="compact")).model.network == "compact"


@pytest.mark.parametrize(
    ("keys", "network"),
    [
        ({}, "guided"),
        ({"segmentation": {"threshold": 0.4}, "optimizer": {"learning_rate": 0.01}}, "guided"),
        ({"model": {"network": "guided", "fov": 32}, "loss": {"name": "mse"}}, "guided"),
        ({"model": {"fov": 17}}, "standard"),
        ({"loss": {"object_weight": 2}}, "standard"),
        ({"sampling": {"max_passes": 3}}, "standard"),
        ({"segmentation": {"consensus": False}}, "standard"),
    ],
)
def test_an_ffn_is_guided_unless_its_keys_are_of_another(tmp_path, keys, network):
    project = project_of(tmp_path, (80, 90, 100), (8, 8, 8)).set(runs={"tiny": keys})
    job = project.plan().job("train_model", "tiny").job
    as_received = jobs.TrainJob.model_validate_json(json.dumps(job.changed()))
    assert as_received.run.model_dump() == job.run.model_dump()
    assert (job.run.task, job.run.model.network) == ("ffn", network) and job.manifest


def test_the_guided_ffn_never_displaces_another_unasked(tmp_path, neurites):
    project = Project(tmp_path / "trained", neurites).set_run(steps=1).train()
    with pytest.raises(UserError, match=r"the default is 'guided'. Write `network: \w+` to keep"):
        project.set(runs={"tiny": {}}).plan()
    project = project_of(tmp_path, (80, 90, 100), (8, 8, 8)).set(runs={"tiny": {}})
    with pytest.raises(UserError, match=r"no use for segmentation\.consensus"):
        project.set(segmentation__consensus=True).plan()


@pytest.mark.parametrize(
    ("voxel_size", "pools", "fov", "read"),
    [
        ((8, 8, 8), [(2, 2, 2)] * 2, (16, 72, 72), 28),
        ((30, 6, 6), [(2, 2, 2)] * 2, (8, 144, 144), 20),
        ((50, 4.6, 4.6), [(1, 2, 2), (2, 2, 2)], (4, 208, 208), 12),
        ((900, 4, 4), [(1, 2, 2)] * 2, (4, 208, 208), 12),
    ],
)
def test_a_mask_network_halves_very_thick_sections_late_and_mirrors_none(
    tmp_path, voxel_size, pools, fov, read
):
    model = run_of(project_of(tmp_path, (30, 300, 300), voxel_size, task="mask")).model
    assert (model.pools, model.fov) == (pools, fov)
    assert model.window((12, 64, 64)).input[0] == read
    assert model.window((1, 64, 64)).input[0] >= 4


@pytest.mark.parametrize(("model", "margin"), [({}, 103), ({"network": "unet"}, 146)])
def test_turning_takes_no_centres_from_the_compact_mask_network(tmp_path, model, margin):
    project = project_of(tmp_path, (30, 300, 320), (40, 4, 4), task="mask")
    project.set_run(model=model | {"fov": [8, 208, 208]}, augment={"rotation": True})
    assert run_of(project).geometry.margin == (3, margin, margin)
