import shutil

import h5py
import keras
import numpy as np
import pytest
from support import ROOT, assert_same_arrays, trainable_of, write_volume

from ffnflow.artifacts.models import read_weights
from ffnflow.errors import UserError
from ffnflow.models.weights import values
from ffnflow.settings.ffn import FfnRun
from ffnflow.tasks.ffn.spectral import spectrally_normalised
from ffnflow.tasks.ffn.stream import Batch


def task_with(fov=(5, 7, 9), **model):
    """With random weights, as zeros would hide most layers."""
    task = trainable_of(FfnRun(model={"depth": 3, "features": 8} | model).with_fov(fov))
    rng = np.random.default_rng(0)
    for variable in task.parts["network"].variables:
        variable.assign(rng.normal(0, 0.2, variable.shape))
    return task, task.parts["network"].network


def batch(*examples, fov=(5, 7, 9)):
    image, canvas = np.stack(
        [np.random.default_rng(i).normal(size=(2, *fov, 1)) for i in examples], 1
    ).astype("f4")
    return Batch(image, canvas, np.ones_like(image, bool), np.ones_like(image))


@pytest.mark.parametrize("network", ["standard", "multiscale"])
@pytest.mark.parametrize("fov", [(9, 11, 19), (5, 17, 17), (1, 13, 13)])
def test_an_untrained_network_leaves_the_canvas_alone(network, fov):
    task = trainable_of(FfnRun(model={"network": network, "depth": 2, "features": 2}).with_fov(fov))
    np.testing.assert_array_equal(task.forward(batch(0, fov=fov)), batch(0, fov=fov).canvas)


@pytest.mark.parametrize(
    ("model", "depends_on_batch", "has_statistics"),
    [
        ({}, False, False),
        ({"norm": "instance"}, False, False),
        ({"norm": "batch"}, False, True),
        ({"norm": "batch", "adaptive_norm": True}, True, True),
    ],
)
def test_which_statistics_each_mode_uses_and_updates(model, depends_on_batch, has_statistics):
    task, network = task_with(**model)
    learnt, before = values(network.trainable_weights), values(network.non_trainable_weights)

    def statistics_moved():
        return any(
            (array != before[name]).any()
            for name, array in values(network.non_trainable_weights).items()
        )

    first, second = task.forward(batch(0, 1))[0], task.forward(batch(0, 2))[0]
    assert np.allclose(first, second, atol=1e-5) != depends_on_batch
    assert statistics_moved() == depends_on_batch
    task.gradients(batch(0, 1), 0)
    assert statistics_moved() == has_statistics
    assert_same_arrays(values(network.trainable_weights), learnt)


@pytest.mark.parametrize("norm", ["batch", "instance"])
def test_norms_sit_at_each_block_and_before_the_head(norm):
    task = trainable_of(FfnRun(model={"depth": 3, "norm": norm}).with_fov((5, 7, 9)))
    scales = {
        name: array
        for name, array in values(task.parts["network"].variables).items()
        if "gamma" in name
    }
    assert list(scales) == ["conv1_norm/gamma", "conv2_norm/gamma", "conv_lom_norm/gamma"]
    assert np.allclose(list(scales.values()), 0.1)


def test_instance_norm_undoes_a_change_of_scale():
    task, network = task_with(norm="instance")
    before = task.forward(batch(0))
    for variable in network.get_layer("conv0_b").weights:
        variable.assign(3 * variable)
    np.testing.assert_allclose(task.forward(batch(0)), before, atol=5e-3)


@pytest.mark.parametrize("attention_block", [None, 1])
def test_attention_sees_past_the_receptive_field(attention_block):
    fov = (1, 21, 25)
    task, _ = task_with(fov, network="tracer", attention_block=attention_block)
    changed = batch(0, fov=fov)
    changed.image[0, 0, :3, :3] += 5
    moved = task.forward(changed) - task.forward(batch(0, fov=fov))
    assert (abs(moved[0, 0, -1, -1]) > 1e-6) == bool(attention_block)
    assert moved[0, 0, 1, 5] != 0 and moved[0, 0, 5, 1] != 0  # it mixes along x and along y


def test_spectral_normalisation_gives_a_largest_singular_value_of_one():
    kernel = keras.ops.convert_to_tensor(
        np.random.default_rng(0).normal(size=(1, 3, 3, 4, 6)), "float32"
    )
    assert np.linalg.norm(np.reshape(spectrally_normalised(kernel), (-1, 6)), 2) == pytest.approx(
        1, abs=0.02
    )


def test_the_membrane_map_is_a_second_channel_with_its_own_scale(project, neurites):
    from scipy.ndimage import morphological_gradient

    edges = morphological_gradient(h5py.File(neurites)["labels"][:], 3) > 0
    path = write_volume(project.folder / "membrane.h5", membrane=edges.astype("u1"))
    project.set(
        volumes__0__membrane=str(path),
        volumes__1__membrane={"path": str(path), "mean": 1, "stddev": 2},
    )
    project.set_run(model__membrane=True).train().do("evaluate_model")
    assert read_weights(project.path("model"))["conv0_a/kernel"].shape[-2] == 3

    from ffnflow.artifacts.statistics import VolumeStatistics

    a, b = (
        VolumeStatistics.read(project.folder / f"results/volumes/{name}.json").open()
        for name in "ab"
    )
    np.testing.assert_allclose(a.channels(a.label_box).std(axis=(0, 1, 2), dtype=float), 1, 1e-3)
    np.testing.assert_array_equal(b.channels(b.label_box)[..., 1], (edges[30:] - 1) / 2)


def test_a_smaller_output_updates_the_middle_of_the_canvas(project):
    sizes = {
        "fov": [7, 11, 13],
        "canvas_fov": [7, 9, 11],
        "output_fov": [3, 5, 7],
        "deltas": [1, 2, 2],
    }
    task = trainable_of(FfnRun(model={"depth": 1, **sizes}))
    given = Batch(batch(0, fov=(7, 11, 13)).image, batch(0, fov=(7, 9, 11)).canvas, None, None)
    np.testing.assert_array_equal(task.forward(given), given.canvas[:, 2:5, 2:7, 2:9])
    project.config["runs"]["tiny"]["model"] |= sizes
    counts = project.train().do("evaluate_model").json("evaluation.json")["sweep"][0]["counts"]
    assert sum(counts[key] for key in ("tp", "fp", "fn", "tn")) == 12 * 5 * 9 * 11


def test_a_users_network_is_imported_only_when_the_config_names_it(project):
    shutil.copy(ROOT / "config/examples/my_networks.py", project.folder)
    model = {"network": "my_networks.valid_stack", "arguments": {"layers": 1}, "fov": 9}
    with pytest.raises(UserError, match=r"returned \(7, 7, 7, 1\).*output_fov"):
        project.set_run(model=model).train()
    project.set_run(model__output_fov=7).train().do("evaluate_model")
    assert sorted(read_weights(project.path("model"))) == [
        "conv3d/bias",
        "conv3d/kernel",
        "conv3d_1/bias",
        "conv3d_1/kernel",
    ]

    shutil.copytree(project.path("model"), project.folder / "downloaded")
    project.set(runs={"again": {"steps": 0, "init_from": "downloaded"}})
    with pytest.raises(UserError, match="a data file may not name code"):
        project.plan()
    project.set_run("again", model={"network": model["network"]}).do(
        "choose_held_out", "adopt_model", "evaluate_model"
    )
    assert (
        project.json("evaluation.json", "again")["roles"]
        == project.json("evaluation.json")["roles"]
    )
