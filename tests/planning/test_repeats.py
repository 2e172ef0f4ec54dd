"""`check` foretells which finished trainings the workflow would repeat."""

import contextlib
import os
import shutil
import tarfile

import h5py
import pytest
from support import Project

from ffnflow.planning.repeats import repeated_trainings
from ffnflow.settings.yaml_files import read_yaml

ADDED = {"name": "added", "role": "train", "image": "em.h5:raw", "labels": "em.h5:labels"}
ADDED["box"] = ":28,:,:"
CURE = "`sampling: {volumes: [a, b]}`"


@pytest.fixture(scope="module")
def _finished(tmp_path_factory, neurites):
    """`more` starts from `tiny`."""
    project = Project(tmp_path_factory.mktemp("finished"), "em.h5")
    shutil.copy(neurites, project.folder / "em.h5")
    project.set(evaluation__patches=2).set_run(steps=2).train().do("evaluate_model")
    return project.set(runs__more={"init_from": "tiny", "steps": 1}).train()


@pytest.fixture
def finished(_finished, tmp_path):
    return _finished.copied_to(tmp_path / "copy")


def forecast(project, may_read=True):
    """The lines, by run."""
    plan = project.plan()
    with contextlib.chdir(project.folder):
        return {line.split("'")[1]: line for line in repeated_trainings(plan, lambda _: may_read)}


@pytest.mark.parametrize("may_read", [True, False])
def test_a_copy_and_changes_that_only_continue_repeat_nothing(finished, may_read):
    os.utime(finished.folder / "em.h5", (0, 0))
    finished.set_run("more", steps=50, backend__xla=True, records__curve_steps=7)
    assert forecast(finished.set(runs__new={"init_from": "tiny"}), may_read) == {}


@pytest.mark.parametrize("may_read", [True, False])
def test_an_added_volume_is_named_with_its_cure(finished, may_read):
    finished.config["volumes"].append(ADDED)
    lines = forecast(finished, may_read)
    assert "also learn from 'added'" in lines["tiny"] and CURE in lines["tiny"]
    assert "starts from 'tiny', which gets new weights" in lines["more"]


def test_the_cure_keeps_the_training(finished):
    del finished.config["runs"]["more"]
    finished.config["volumes"].append(ADDED)
    assert forecast(finished.set_run(sampling__volumes=["a", "b"])) == {}
    assert len(list(finished.train().path("checkpoints").iterdir())) == 1


@pytest.mark.parametrize(
    ("change", "run", "cause"),
    [
        ({"runs__tiny__model__depth": 3}, "tiny", "start: model.depth (2 → 3) has changed"),
        ({"runs__tiny__steps": 1}, "tiny", "steps (lowered from 2 to 1)"),
        ({"runs__tiny__steps": 9}, "more", "starts from 'tiny'"),
        ({"volumes__0__box": "0:28,:,:"}, "tiny", "volume 'a' differs in its labels"),
        ({"coordinates__max_per_class": 30}, "tiny", "coordinates.max_per_class (40 → 30)"),
        ({"partitions__min_size": 900}, "tiny", "may be trained again: partitions.min_size"),
    ],
)
def test_other_causes_are_named(finished, change, run, cause):
    lines = forecast(finished.set(**change))
    assert cause in lines[run] and ("tiny" in lines) == (run == "tiny")


def test_corrected_labels_are_noticed(finished):
    with h5py.File(finished.folder / "em.h5", "a") as file:
        file["labels"][3, 4, 5] += 1
    assert "volume 'a' differs in its labels" in forecast(finished)["tiny"]


def test_a_released_project_repeats_only_what_a_new_volume_reaches(data, tmp_path):
    with tarfile.open(data / "released/4a2b56a.tar.gz") as archive:
        archive.extractall(tmp_path)
    project = Project(tmp_path, "")
    project.config = read_yaml(tmp_path / "config.yaml")
    assert forecast(project.set_run("flood", steps=400)) == {}
    project.config["volumes"].append(ADDED)
    lines = forecast(project)
    assert lines.keys() == {"flood", "affinities"} and all(CURE in one for one in lines.values())
