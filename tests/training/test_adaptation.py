import json
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
from support import PREPARE, Project, assert_same_arrays, write_volume

from ffnflow.artifacts.models import read_card, read_weights
from ffnflow.compat.checkpoint import import_checkpoint
from ffnflow.errors import UserError

AFTER = ("evaluate_model", "write_report")


@pytest.fixture(scope="module")
def model(tmp_path_factory, neurites):
    """A model with batch norm, trained with one fixed scale."""
    project = Project(tmp_path_factory.mktemp("base"), neurites).set(
        volumes__0__mean=130, volumes__0__stddev=45
    )
    project.set_run(
        steps=150, model__norm="batch", optimizer__learning_rate=0.01, sampling__move_threshold=0.8
    )
    return project.train().do("evaluate_model").path("model")


def loss(project, run):
    return project.json("evaluation.json", run)["roles"]["validation"]["scores"]["patch_loss"]


def test_evaluation_alone_needs_no_training_volume_and_changes_no_weight(project, model):
    b = project.config["volumes"][1]
    project.set(volumes=[b, {**project.config["volumes"][0], "role": "test"}])
    project.set(runs={name: {"steps": 0, "init_from": str(model)} for name in ("one", "two")})
    project.set_run("two", model={"adaptive_norm": True}).do(*PREPARE, "adopt_model", *AFTER)
    for run in ("one", "two"):
        assert_same_arrays(read_weights(project.path("model", run)), read_weights(model))
    original = json.loads((model.parent / "evaluation.json").read_text())["roles"]["validation"]
    assert project.json("evaluation.json", "one")["roles"]["validation"] == original
    assert loss(project, "two") != loss(project, "one")
    table = pd.read_csv(project.folder / "results/tables/volumes.csv")
    assert sorted(zip(table.run, table.volume, strict=True)) == [
        ("one", "a"),
        ("one", "b"),
        ("two", "a"),
        ("two", "b"),
    ]
    assert "with no further training" in (project.folder / "results/report.html").read_text()


def test_a_top_up_changes_only_statistics_and_helps_on_shifted_contrast(project, neurites, model):
    shifted = write_volume(
        project.folder / "shifted.h5", raw=h5py.File(neurites)["raw"][:] * 2.0 + 100
    )
    project.set(volumes__0__image=str(shifted), volumes__1__image=str(shifted))
    top_up = {"steps": 100, "init_from": str(model), "optimizer": {"trainable": "norm_statistics"}}
    project.set(runs={"before": {"steps": 0, "init_from": str(model)}, "after": top_up})
    project.train().do("adopt_model", *AFTER)
    old, new = read_weights(model), read_weights(project.path("model", "after"))
    assert {name for name in old if (old[name] != new[name]).any()} == {
        name for name in old if "moving" in name
    }
    assert loss(project, "after") < 0.9 * loss(project, "before")


def test_fine_tuning_starts_from_the_models_weights_and_settings(project, model):
    copy = shutil.copytree(model, project.folder / "start")
    tuned = {
        "steps": 3,
        "init_from": "start",
        "model": {"fov": [7, 11, 11]},
        "optimizer": {"learning_rate": 1e-5},
    }
    project.set(runs__tiny=tuned).train().do("evaluate_model")
    change = abs(
        project.weights()["conv_lom/kernel"] - read_weights(model)["conv_lom/kernel"]
    ).max()
    assert 0 < change < 1e-4
    card, old = read_card(project.path("model")), read_card(model)
    assert (card.model.fov, card.model.norm) == ((7, 11, 11), "batch")
    assert (card.thresholds, card.normalisation) == (old.thresholds, old.normalisation)

    shutil.copy(project.path("model") / "weights.npz", copy)
    assert (
        len(list(project.train().path("checkpoints").iterdir())) == 2
    )  # other weights, another training


@pytest.mark.slow
def test_the_published_model_can_be_evaluated(project, data):
    facts = {"fov": 33, "deltas": 8, "mean": 128, "stddev": 33, "voxel_size": None}
    import_checkpoint(
        str(data / "fib25_model/model.ckpt-27465036"), project.folder / "published", facts
    )
    path = data / "fib25/training_sample2.h5"
    row = {
        "name": "fib25",
        "role": "test",
        "image": f"{path}:raw",
        "labels": f"{path}:labels",
        "box": "100:170,100:170,100:170",
    }
    project.set(
        volumes=[row], runs={"tiny": {"steps": 0, "init_from": "published"}}, evaluation__patches=2
    )
    scores = project.do(*PREPARE, "adopt_model", *AFTER).json("evaluation.json")["roles"]["test"][
        "scores"
    ]
    assert scores["precision"] > 0.9 and scores["f1"] > scores["baseline_f1"]


def test_validation_during_training_scores_the_model_and_disturbs_nothing(project, neurites):
    plain = Project(project.folder / "plain", neurites)
    for one in (plain, project):
        one.set_run(
            model__norm="batch",
            model__adaptive_norm=True,
            optimizer={"average_decay": 0.9, "learning_rate": 0.01},
        )
    project.set(evaluation__batch_size=2).set_run(
        records={"validation_steps": 5, "checkpoint_steps": 5}
    )
    assert_same_arrays(project.train().weights(), plain.train().weights())
    during = pd.read_csv(project.checkpoints().folder / "validation.csv")
    sweep = project.do(*AFTER).json("evaluation.json")["sweep"]
    assert during.step.tolist() == [row["step"] for row in sweep] == [5, 10, 12]
    np.testing.assert_allclose(
        during.patch_loss, [row["scores"]["patch_loss"] for row in sweep], 1e-5
    )


def test_the_sweep_over_checkpoints_can_be_narrowed(project):
    project.set_run(records={"checkpoint_steps": 2, "keep_recent": None}).train()
    project.set(evaluation__checkpoints=3, evaluation__max_step=11).do("evaluate_model")
    assert [row["step"] for row in project.json("evaluation.json")["sweep"]] == [2, 6, 10]
    with pytest.raises(UserError, match=r"checkpoints kept are \[2, 4"):
        project.set(evaluation__max_step=1).do("evaluate_model")
