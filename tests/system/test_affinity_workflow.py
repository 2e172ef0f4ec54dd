"""An affinity run from its config to a scored segmentation."""

import copy
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from support import (
    PREPARE,
    Project,
    browse,
    ffnflow,
    in_process,
    planned_rules,
)

from ffnflow.artifacts.models import read_card
from ffnflow.evaluation.score import score
from ffnflow.models import dense


@pytest.fixture(scope="module")
def _finished(tmp_path_factory, neurites):
    project = Project(tmp_path_factory.mktemp("affinity"), neurites).with_affinity_run()
    project.config["volumes"].append({**project.config["volumes"][1], "name": "c", "role": "test"})
    project.set(volumes__1__box="30:44,:,:", volumes__2__box="44:,:,:")
    project.set_run(steps=300, optimizer__learning_rate=0.01, records__checkpoint_steps=150)
    project.set_run(model__neighborhood="long_range").update()
    return project


@pytest.fixture
def finished(_finished, tmp_path):
    return _finished.copied_to(tmp_path / "copy")


def test_the_threshold_is_chosen_on_validation_and_saved_with_the_model(finished, neurites):
    figures, curves = (
        finished.summary()["tiny"],
        pd.read_csv(finished.folder / "results/tables/thresholds.csv"),
    )
    scores, threshold = (
        figures["validation"],
        read_card(finished.path("model")).segmentation.threshold,
    )
    assert scores["threshold"] == figures["test"]["threshold"] == threshold
    assert scores["voi"] == pytest.approx(curves[curves.role == "validation"].voi.min())
    assert scores["voi"] < 0.4 * scores["baseline_voi"] and scores["coverage"] == 1
    written = score(f"{neurites}:labels", str(finished.path("segmentations/c.h5")), "segment")
    assert written == pytest.approx({key: figures["test"][key] for key in written})


def test_the_report_shows_scores_thresholds_and_slices(finished):
    with browse(finished.folder / "results/report.html") as page:
        assert f"VOI is {finished.summary()['tiny']['validation']['voi']:.2f}" in page.inner_text(
            ".good"
        )
        assert page.get_by_alt_text("against the threshold").count() == 1
        assert page.locator(".gallery.slices img").count() == 2 * 4 * 3


def test_a_new_threshold_reruns_no_network(_finished, finished, monkeypatch):
    before = finished.summary()["tiny"]["validation"]
    plan = copy.deepcopy(_finished).set(segmentation__threshold=0.99).dry_run()
    assert planned_rules(plan) == {"evaluate_model", "write_report"}
    monkeypatch.setattr(dense, "saved_network", None)
    finished.set(segmentation__threshold=0.99).do("evaluate_model", "write_report")
    assert finished.summary()["tiny"]["validation"]["voi_split"] > before["voi_split"]
    assert read_card(finished.path("model")).segmentation.threshold == 0.99
    with pytest.raises(TypeError, match="not callable"):
        finished.set(segmentation__seed_radius=5).do("evaluate_model")


def test_segment_applies_the_model_and_keeps_its_fragments(finished, neurites, monkeypatch):
    model, output = finished.path("model"), finished.folder / "out.zarr"
    ffnflow("segment", model, f"{neurites}:raw", output, "--box=44:,:,:")
    with h5py.File(finished.path("segmentations/c.h5")) as file:
        assert (zarr.open_group(output, mode="r")["labels"][:] == file["labels"][:]).all()
    assert "take the nearest segment" in ffnflow("score", f"{neurites}:labels", output)
    # The test volume holds little more than one neuron, so one segment scores well there.
    by_mutex = output.with_name("mutex.h5")
    in_process("segment", model, f"{neurites}:raw", by_mutex, box="30:44,:,:", method="mutex")
    mutex = score(f"{neurites}:labels", str(by_mutex), "segment")
    baseline = finished.summary()["tiny"]["validation"]["baseline_voi"]
    assert mutex["voi_split"] + mutex["voi_merge"] < 0.5 * baseline
    monkeypatch.setattr(dense, "saved_network", None)
    in_process("segment", model, f"{neurites}:raw", output, box="44:,:,:", threshold=1)
    group = zarr.open_group(output, mode="r")
    assert (group["labels"][:] == group["fragments"][:]).all()


def test_an_adopted_model_keeps_its_threshold_and_stays_out_of_excluded_voxels(finished, neurites):
    threshold = read_card(finished.path("model")).segmentation.threshold
    excluded = np.zeros((56, 36, 40), bool)
    excluded[:, :9] = True
    with h5py.File(finished.folder / "no.h5", "w") as file:
        file["no"] = excluded
    finished.set(volumes=[finished.config["volumes"][2] | {"exclude": "no.h5"}])
    finished.set(
        runs={"old": {"task": "affinity", "steps": 0, "init_from": "results/runs/tiny/model"}}
    )
    finished.do(*PREPARE, "adopt_model", "evaluate_model", "write_report")
    with h5py.File(finished.path("segmentations/c.h5", "old")) as file:
        assert ((file["labels"][:] == 0) == excluded[44:]).all()
        assert file["labels"].attrs["threshold"] == threshold


def test_an_evaluation_keeps_what_a_user_has_added_or_edited(finished):
    copied = shutil.copy(finished.path("segmentations/b.h5"), finished.path("segmentations/my.h5"))
    finished.path("model/README").write_text("mine")
    assert "Nothing to be done" in finished.dry_run()
    with h5py.File(finished.path("segmentations/c.h5"), "a") as file:
        file["labels"][3, 4, 5] = 999
    finished.set(segmentation__threshold=0.9).do("evaluate_model")
    assert [path.name for path in copied.parent.glob("*.old*")] == ["c.old1.h5"] and copied.exists()
    assert finished.path("model/README").read_text() == "mine"
