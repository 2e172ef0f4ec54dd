"""Planning and training affinity runs."""

import re

import h5py
import numpy as np
import pandas as pd
import pytest
import yaml
from support import (
    ROOT,
    Project,
    assert_same_arrays,
    write_volume,
)

from ffnflow.errors import UserError
from ffnflow.settings.yaml_files import read_yaml

ROTATE = {"augment__elastic": {"rotation": [0, 90]}, "model__fov": [12, 28, 28]}


@pytest.fixture
def affinity(project):
    return project.with_affinity_run()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__fov": [12, 15, 16]}, r"cannot take \[12, 15, 16\]. Use \[12, 14, 16\] or"),
        ({"model__fov": [40, 16, 16]}, r"needs 40×16×16 .* 'a' has 30×36×40.*fov: \[30, 16, 16\]"),
        ({"augment__elastic": {"prob_shift": 0.1, "max_misalign": 12}}, "needs 12×41×41"),
        ({"model__neighborhood": "longrange"}, "Did you mean 'long_range'"),
        ({"model__neighborhood": [[0, 0, 1]]}, "needs an offset along y and one along x"),
        ({"model__neighborhood": [[0, 0, 1], [0, 0, 1]]}, r"\[0, 0, 1\] is listed twice"),
        ({"model__neighborhood": []}, "needs an offset along y"),
        ({"model__fov": [1, 16, 16]}, "needs pools of 1 along z"),
        ({"augment__elastic": {"prob_slip": 0.1}}, "give max_misalign"),
        ({"augment__elastic": {"prob_shift": 0.8, "max_misalign": 6}}, "needs 12×43×43"),
        ({"model__foreground": True, "loss__zero_is_unlabelled": True}, "Give 'a' a `foreground`"),
        ({"model__kernels": [3]}, "1 kernels, but `pools` makes 2 levels"),
        ({"segmentation__method": "mutex"}, "mutex needs nearest offsets and longer ones"),
        ({"sampling__probabilities": {"b": 2}}, "probabilities: no 'b'"),
        ({"coordinates__margin": 3}, "draws its own places"),
    ],
)
def test_what_cannot_work_is_refused_in_the_plan(affinity, changes, message):
    with pytest.raises(UserError, match=message):
        affinity.set_run(**changes).plan()


@pytest.mark.parametrize("cure", ["model.fov", "sampling.pad"])
def test_a_rotation_without_room_is_refused_with_sizes_that_work(affinity, cure):
    with pytest.raises(UserError, match="needs 12×41×41") as refusal:
        affinity.set_run(steps=3, **ROTATE).plan()
    value = yaml.safe_load(re.search(rf"{cure}: (\[.*?\]|\d+)", str(refusal.value))[1])
    assert affinity.set_run(**{cure.replace(".", "__"): value}).train().weights()


def test_only_axes_of_equal_voxel_size_are_swapped(affinity):
    affinity.set_run(augment__permute=["z", "x"]).plan()
    with pytest.raises(UserError, match="Swap only axes that are alike"):
        affinity.set(volumes__0__voxel_size=[40, 4, 4]).plan()


OUTPUTS = {
    "a": (56, 56, 56),
    "b": (1, 92, 92),
    "c": (60, 60, 60),
    "d": (8, 96, 96),
    "e": (1, 8, 8),
    "f": (52, 52, 52),
}
REDUCED_FOVS = {"a": [30, 214, 214], "b": [1, 52, 52], "c": 44, "d": [8, 16, 16], "f": 92}


@pytest.mark.parametrize("name", "abcdef")
@pytest.mark.slow
def test_each_published_pipeline_trains_and_writes_its_snapshot(project, data, name):
    (project.folder / "data").symlink_to(data)
    project.config = read_yaml(ROOT / f"config/examples/affinity_{name}.yaml")
    [(label, run)] = project.config["runs"].items()
    model = project.plan().job("train_model", label).job.run.model
    assert model.label_size == OUTPUTS[name]
    project.config["volumes"][1:] = []
    project.set(volumes__0__box="0:40,:,:").set_run(label, steps=2, batch_size=1, backend={})
    run["model"] |= {"features": 2, "growth": 1, "fov": REDUCED_FOVS.get(name, model.fov)}
    folder = project.train().checkpoints(label).folder
    assert sorted(path.name for path in folder.glob("snapshots/*")) == [
        "batch_1.hdf",
        "batch_2.hdf",
    ]
    with h5py.File(folder / "snapshots/batch_2.hdf") as file:
        assert set(file) - {"neighborhood"} == {
            "raw",
            "labels",
            "targets",
            "weights",
            "prediction",
            "gradient",
            "embedding",
        }
        assert file["prediction"].shape[:2] == (1, {"b": 2, "c": 4, "e": 2, "f": 729}.get(name, 3))
        assert file.attrs["loss"] > 0 and file["gradient"][:].any()
    steps = set(pd.read_csv(folder / "pipeline.csv").pipeline_step)
    assert {"read_image", "affinities", "all", *run["augment"]} - steps <= {
        "permute",
        "reflect",
        "elastic",
    }


@pytest.mark.parametrize("name", ["fib25_affinity", "ac4_affinity"])
def test_the_examples_on_public_volumes_can_be_planned(project, data, name):
    (project.folder / "data").symlink_to(data)
    project.config = read_yaml(ROOT / f"config/examples/{name}.yaml")
    plan = project.plan()
    assert plan.labels("train_model") and not plan.labels("build_coordinates") and not plan.warnings


def test_a_snapshot_holds_the_loss_its_gradient_and_the_place_of_each_array(affinity):
    affinity.set_run(steps=5, model__padding="valid", model__fov=[20, 22, 24])
    affinity.set_run(records__snapshot_steps=3, sampling__pad=1, optimizer__learning_rate=0.01)
    with h5py.File(affinity.train().checkpoints().folder / "snapshots/batch_3.hdf") as file:
        weights, errors = file["weights"][:], file["prediction"][:] - file["targets"][:]
        counted = np.count_nonzero(weights)
        assert file.attrs["loss"] == pytest.approx((weights * errors**2).sum() / counted, 1e-5)
        np.testing.assert_allclose(file["gradient"], 2 * weights * errors / counted, rtol=1e-4)
        places = {
            name: [*file[name].attrs["offset"], *file[name].attrs["voxel_size"]]
            for name in ("raw", "labels", "embedding")
        }
    assert places["raw"] == [0] * 3 + [10] * 3 and places["labels"] == [80] * 3 + [10] * 3
    assert places["embedding"] == [60] * 3 + [20] * 3


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_learns_nearly_what_float32_does(affinity, neurites, precision):
    exact = Project(affinity.folder / "exact", neurites).with_affinity_run()
    for one in (affinity, exact):
        one.set_run(steps=3, optimizer={"name": "sgd", "learning_rate": 0.5})
    ours, theirs = affinity.set_run(optimizer__precision=precision).train(), exact.train()
    head = ours.weights()["head/kernel"], theirs.weights()["head/kernel"]
    assert (
        head[0].dtype == np.float32 and 0 < abs(head[0] - head[1]).max() < 0.03 * abs(head[1]).max()
    )


def test_a_step_that_overflows_float16_is_taken_again_at_a_lower_scale(affinity):
    affinity.set_run(steps=2, loss__affinity_weight=1000, optimizer__precision="mixed_float16")
    assert affinity.train().weights()["head/kernel"].any()


@pytest.mark.slow
def test_a_loaders_error_ends_both_ranks_with_its_cause(affinity):
    affinity.set(volumes__0__ignore_ids=list(range(2, 999))).set_run(workers=2)
    affinity.set_run(sampling__min_labelled=1, backend={"loaders": 2, "name": "mpi"})
    output = affinity.command("train", ranks=2, status=2)
    assert (
        "no place was found that has sampling.min_labelled" in output and "Traceback" not in output
    )


def test_grey_values_of_unknown_range_are_refused_before_the_first_step(affinity, neurites):
    with h5py.File(neurites) as file:
        write_volume(affinity.folder / "float.h5", raw=file["raw"][:] / 2)
    affinity.set(volumes__0__image="float.h5").set_run(steps=1, augment__noise={})
    with pytest.raises(UserError, match=r"float.h5 holds values from .* needs 0 to 1.*norm_factor"):
        affinity.train()
    assert affinity.set_run(sampling__norm_factor=1 / 128).train().weights()


def test_a_continued_run_ends_where_an_unbroken_one_does(affinity, neurites):
    alone = Project(affinity.folder / "alone", neurites).with_affinity_run()
    for one in (affinity, alone):
        one.set_run(optimizer__name="radam", schedule={"decay": "none", "warmup_steps": 0})
        one.set_run(augment={"elastic": {"jitter": 0.5}, "noise": {}}, records__validation_steps=6)
    affinity.set_run(steps=7).train().set_run(steps=12, backend__loaders=2).train()
    assert affinity.checkpoints().steps() == [7, 12]
    assert_same_arrays(affinity.weights(), alone.train().weights())
    assert pd.read_csv(alone.checkpoints().folder / "validation.csv").patches.tolist() == [12, 12]


def test_a_network_of_ones_own_can_show_its_embedding(affinity):
    (affinity.folder / "my_encoder.py").write_text(
        "from keras.layers import Conv3D\n"
        "def net(image): return Conv3D(2, 1)(Conv3D(5, 1, name='embedding')(image))"
    )
    model = {"network": "my_encoder:net", "fov": [1, 12, 14]}
    affinity.set_run(steps=1, model=model, records__snapshot_steps=1).train().do("evaluate_model")
    with h5py.File(affinity.checkpoints().folder / "snapshots/batch_1.hdf") as file:
        assert file["embedding"].shape == (2, 5, 1, 12, 14)
