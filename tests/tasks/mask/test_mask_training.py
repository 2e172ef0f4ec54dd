"""Mask runs in the one loop: settings, learning, scores, and the original flags."""

import contextlib

import h5py
import numpy as np
import pytest
from support import PREPARE, ROOT, Project, assert_same_arrays, ffnflow, write_volume

from ffnflow.artifacts.models import read_card
from ffnflow.artifacts.tfrecord import RecordEncoder
from ffnflow.compat.train_mask import MaskFlags
from ffnflow.errors import UserError
from ffnflow.metrics.classes import class_scores, count_confusion
from ffnflow.settings.yaml_files import read_yaml
from ffnflow.volumes.volume import open_volume


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__fov": [1, 13, 16]}, r"cannot take \[1, 13, 16\]. Use \[1, 12, 16\] or \[1, 14,"),
        ({"model__padding": "valid", "model__fov": [1, 8, 16]}, r"Use \[1, 12, 16\]"),
        ({"model__label_size": [1, 14, 4]}, r"label_size: .*at most \[1, 12, 16\]"),
        ({"model__network": "unet2d"}, "Did you mean 'unet_2d'"),
        ({"model__pools": [2, 2]}, "2 levels need 2 and 1"),
        ({"model": {"network": "tissue_model", "fov": [1, 9, 30]}}, r"Use \[1, 22, 30\]"),
        ({"loss__class_weights": [1, 2]}, "give 3, one a class"),
        ({"loss__name": "softmax", "model__num_classes": 1}, "softmax needs several outputs"),
        ({"model__fov": [1, 32, 32], "augment__rotation": True}, "too small for any centre"),
        ({"sampling__volumes": ["aa"]}, "no labelled 'aa'. Did you mean 'a'"),
        ({"sampling__max_passes": 2}, "unknown key 'max_passes'"),
    ],
)
def test_what_cannot_work_is_refused_in_the_plan(masks, changes, message):
    with pytest.raises(UserError, match=message):
        masks.set_run(**changes).plan()


def test_bfloat16_learns_nearly_what_float32_does(masks):
    masks.set_run(steps=3, model={"fov": [2, 12, 16], "num_classes": 3, "channels": [8, 8]})
    masks.set_run(optimizer={"name": "sgd", "learning_rate": 0.5})
    mixed = masks.copied_to(masks.folder / "mixed").set_run(optimizer__precision="mixed_bfloat16")
    ours, theirs = (one.train().weights()["head/kernel"] for one in (mixed, masks))
    assert ours.dtype == np.float32
    assert 0 < abs(ours - theirs).max() < 0.03 * abs(theirs).max()


def summary_of(project, run="tiny"):
    project.do(*PREPARE, "train_model", "evaluate_model", "write_report")
    return project.summary()[run]


@pytest.mark.parametrize(
    ("loss", "model"),
    [
        ("mse", {"num_classes": 1}),
        ("bce", {"num_classes": 1, "padding": "valid"}),
        ("dice", {"label_size": [1, 7, 10]}),
        ("softmax", {"network": "unet_with_bn", "fov": [4, 8, 12]}),
    ],
)
def test_each_loss_learns_the_classes(masks, loss, model):
    masks.config["runs"]["tiny"]["model"] |= model
    masks.set_run(steps=120, batch_size=4, loss__name=loss, optimizer__learning_rate=0.03)
    if binary := model.get("num_classes") == 1:
        masks.set(volumes__0__ignore_ids=[2], volumes__1__ignore_ids=[2])
    dice = summary_of(masks.set(evaluation__patches=4))["validation"]["dice"]
    assert len(dice) == (2 if binary else 3) and min(dice) > 0.9


def test_the_scores_are_those_of_the_prediction_that_users_get(masks, tissue):
    row = {"name": "c", "role": "predict", "image": f"{tissue}:raw", "box": "30:,:,:"}
    masks.config["volumes"].append(row)
    masks.set(evaluation__patches=100).set_run(model__num_classes=4, optimizer__learning_rate=0.01)
    scores = summary_of(masks.set_run(steps=60))["validation"]
    masks.do("predict_volume")
    predicted = open_volume(f"{masks.folder}/results/predictions/tiny/c.zarr")
    found = predicted.read(predicted.box)
    with h5py.File(tissue) as file:
        truth = file["classes"][30:]
    matrix = [[((truth == t) & (found == p)).sum() for p in range(4)] for t in range(4)]
    assert scores["confusion"] == matrix and np.count_nonzero(matrix) > 3
    assert scores["dice"][3] is None  # neither in the truth nor predicted


def test_class_scores_follow_their_definitions():
    rng = np.random.default_rng(0)
    truth, found = rng.integers(3, size=(2, 4, 5, 6), dtype=np.uint8)
    known = rng.random(truth.shape) < 0.7
    scores = class_scores(count_confusion(truth, found, known) + {"patches": 1}, 3)
    for c in range(3):
        t, p = truth[known] == c, found[known] == c
        assert scores[f"dice_{c}"] == 2 * (t & p).sum() / (t.sum() + p.sum())
        assert scores[f"iou_{c}"] == (t & p).sum() / (t | p).sum()
        assert (scores[f"precision_{c}"], scores[f"recall_{c}"]) == (t[p].mean(), p[t].mean())
    assert scores["mean_dice"] == (scores["dice_1"] + scores["dice_2"]) / 2


def test_a_continued_run_ends_where_an_unbroken_one_does(masks, tissue):
    unbroken = Project(masks.folder / "unbroken", tissue).with_mask_run(tissue)
    for one in (masks, unbroken):
        one.set_run(augment__rotation=True, model__norm="batch")
        one.set_run(schedule={"decay": "none", "warmup_steps": 0})
    masks.set_run(steps=5).train().set_run(steps=12).train()
    assert masks.checkpoints().steps() == [5, 12]
    assert_same_arrays(masks.weights(), unbroken.train().weights())


def test_a_mask_run_takes_a_network_of_ones_own_and_can_be_fine_tuned(masks):
    (masks.folder / "my_masks.py").write_text(
        "import keras\ndef pointwise(image, n): return keras.layers.Conv3D(n, 1)(image)"
    )
    model = {"network": "my_masks:pointwise", "arguments": {"n": 3}, "num_classes": 3, "fov": 9}
    masks.set_run(model=model).train().do("evaluate_model")
    masks.set(runs={"more": {"task": "mask", "steps": 1, "init_from": "results/runs/tiny/model"}})
    with pytest.raises(UserError, match="a data file may not name code"):
        masks.plan()
    masks.set_run("more", model__network=model["network"]).train()
    assert_same_arrays(masks.weights("more"), masks.weights("tiny"), 2e-3)


@pytest.mark.slow
def test_the_vnc_example_runs_on_its_volume(project, data):
    (project.folder / "data").symlink_to(data)
    project.config = read_yaml(ROOT / "config/examples/vnc_mask.yaml")
    project.set(evaluation__patches=2, coordinates__max_per_class=4).set_run("tissue", workers=1)
    assert len(summary_of(project.set_run("tissue", steps=2), "tissue")["validation"]["dice"]) == 5


FLAGS = {
    "data_volumes": "a:tissue.h5:raw",
    "label_volumes": "a:truth.h5:mask",
    "tf_coords": "coords",
    "train_dir": "run1",
    "model_name": "models.unets.unet_dtu_2_pad_concat",
    "model_args": '{"fov_size": [128, 218, 12], "num_classes": 1}',
}


def arguments(**flags):
    return [f"--{name}={value}" for name, value in (FLAGS | flags).items()]


def test_the_original_flags_keep_their_defaults_and_axis_order():
    run = MaskFlags.parse("train_mask", arguments(weighted=True)).run(ranks=2)
    assert (run.geometry.fov, run.geometry.label_size) == ((12, 218, 128),) * 2
    assert (run.steps, run.batch_size, run.loss_name, run.loss.balance) == (100_000, 1, "mse", True)
    assert (run.schedule.scaling, run.optimizer.changed()) == ("linear", {"clip_global_norm": 0})
    with pytest.raises(UserError, match="Did you mean 'unet_2d'"):
        MaskFlags.parse("train_mask", arguments(model_name="unets.unet2d")).run(1)


@pytest.mark.slow
def test_a_job_script_trains_a_model_that_predicts(tmp_path, tissue, monkeypatch):
    with contextlib.chdir(tmp_path), h5py.File(tissue) as file:
        (tmp_path / "tissue.h5").symlink_to(tissue)
        truth = (file["classes"][:] == 1).astype(np.uint8)
        write_volume("truth.h5", None, mask=truth, weights=1.0 + truth)
    centers = np.random.default_rng(0).integers((0, 12, 12), (56, 24, 28), (200, 3))
    (tmp_path / "coords-0").write_bytes(RecordEncoder(["a"])(centers, np.zeros(200)))
    flags = arguments(
        model_name="models.unets.unet_2d",
        model_args='{"fov_size": [16, 16, 1], "num_classes": 1, "width": 0.1}',
        weights_volumes="a:truth.h5:weights",
        max_steps=150,
        batch_size=2,
        image_mean=120,
    )
    with monkeypatch.context() as job:
        job.setenv("SLURM_JOB_GPUS", "0")
        job.setenv("CUDA_VISIBLE_DEVICES", "-1")
        assert "given a GPU" in ffnflow("compat", "train_mask", *flags, cwd=tmp_path, status=2)
    ffnflow("compat", "train_mask", *flags, "--rotation", cwd=tmp_path, ranks=2)
    assert read_card(tmp_path / "run1/model").normalisation.mean == 120
    ffnflow("predict", "run1/model", "tissue.h5:raw", "found.h5", cwd=tmp_path)
    with h5py.File(tmp_path / "found.h5") as file:
        assert (file["classes"][:] == truth).mean() > 0.88 > (truth == 0).mean()
