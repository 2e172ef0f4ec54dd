"""What `init_from` hands on, beside the weights."""

import json

import pytest

from ffnflow.artifacts.models import read_card, save_model
from ffnflow.errors import UserError

LOSSES = {
    "ffn": {"name": "adversarial_sce", "object_weight": 3, "adversary": {"update_every": 5}},
    "mask": {"name": "dice", "class_weights": [1, 5, 9], "balance": True},
    "affinity": {"name": "bce", "grow_boundary": 2, "balance_clip": 0.25},
}


def with_source(project, tissue, task, **loss):
    if task == "mask":
        project.with_mask_run(tissue)
    elif task == "affinity":
        project.with_affinity_run()
    project.set_run(loss=LOSSES[task] | loss)
    save_model(project.folder / "saved", project.plan().runs["tiny"].card, {})
    return project


def loss_of(project, source, **settings):
    task = project.config["runs"]["tiny"]["task"]
    project.set(runs__more={"task": task, "init_from": source, **settings})
    return project.plan().job("train_model", "more").job.run.loss


@pytest.mark.parametrize("source", ["tiny", "saved"])
@pytest.mark.parametrize("task", LOSSES)
def test_the_loss_is_inherited(project, tissue, task, source):
    loss = loss_of(with_source(project, tissue, task), source)
    assert loss == type(loss)(**LOSSES[task])


@pytest.mark.parametrize(("task", "name"), [("ffn", "l1"), ("mask", "mse"), ("affinity", "mse")])
def test_a_key_that_the_run_gives_wins(project, tissue, task, name):
    loss = loss_of(with_source(project, tissue, task), "saved", loss={"name": name})
    assert loss == type(loss)(
        **{key: value for key, value in LOSSES[task].items() if key != "adversary"} | {"name": name}
    )


def test_what_describes_the_labels_is_inherited_only_with_them(project, tissue):
    with_source(project, tissue, "affinity", zero_is_unlabelled=True)
    project.config["volumes"].append(project.config["volumes"][0] | {"name": "c"})
    project.set_run(sampling__volumes=["a", "b"])
    assert loss_of(project, "tiny").zero_is_unlabelled
    assert not loss_of(project, "tiny", sampling={"volumes": ["c", "b"]}).zero_is_unlabelled
    assert not loss_of(project, "saved").zero_is_unlabelled


def test_a_card_without_its_loss_opens_and_stands_for_the_same_results(project, tissue):
    path = with_source(project, tissue, "affinity").folder / "saved/model.json"
    complete, stored = read_card(path.parent), json.loads(path.read_text())
    del stored["training_loss"]
    path.write_text(json.dumps(stored))
    assert loss_of(project, "saved").name == "mse"
    assert read_card(path.parent).model_dump() == complete.model_dump()


def test_labels_are_both_classes_and_objects_only_on_request(project):
    project.set(runs__classes={"task": "mask", "model": {"fov": [1, 12, 16], "encoder": [[6]]}})
    with pytest.raises(UserError, match=r"runs.classes.sampling.volumes: .*'a'.* run 'tiny'"):
        project.plan()
    for name in ("tiny", "classes"):
        project.set_run(name, sampling__volumes=["a", "b"])
    assert set(project.plan().runs) == {"tiny", "classes"}
