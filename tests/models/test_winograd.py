import numpy as np
import pytest
import tensorflow as tf

from ffnflow.models import weights, winograd
from ffnflow.settings.ffn import FfnRun
from ffnflow.tasks.ffn.flood_network import flood_network
from ffnflow.tasks.ffn.network import build_network
from ffnflow.tasks.ffn.stream import Batch
from ffnflow.tasks.ffn.trainable import FfnTrainable
from ffnflow.training.trainable import split

each_network = pytest.mark.parametrize(
    ("model", "threads"),
    [
        ({"fov": [9, 11, 13]}, 1),
        ({"fov": [13, 15, 9], "activation": "leaky_relu", "canvas_input": "tanh"}, 2),
        ({"fov": [11, 13, 17], "membrane": True, "features": 64}, 9),
    ],
)


@each_network
def test_it_equals_tensorflow(model, threads):
    run, rng = FfnRun(model={"depth": 3, "deltas": 2, **model}), np.random.default_rng(threads)
    arrays = {
        name: rng.normal(0, 0.05, array.shape).astype(np.float32)
        for name, array in weights.values(build_network(run.model, run.geometry).weights).items()
    }
    assert winograd.suits(run.model)
    fast = winograd.WinogradNetwork(run.model, run.model.fov, arrays, threads)
    plain = flood_network(run.model, run.geometry, arrays, tuned=False)
    for _ in range(2):  # nothing of a pass may stay in the buffers
        image = rng.normal(size=(*run.model.fov, 1 + run.model.membrane)).astype(np.float32)
        canvas = rng.normal(size=run.model.fov).astype(np.float32)
        assert abs(plain(image, canvas) - canvas).mean() > 0.05
        np.testing.assert_allclose(fast(image, canvas), plain(image, canvas), rtol=0, atol=1e-4)


@each_network
def test_its_gradients_equal_tensorflows(model, threads, monkeypatch):
    monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: threads)
    run, rng = FfnRun(model={"depth": 3, "deltas": 2, **model}), np.random.default_rng(threads)
    fast, plain = FfnTrainable(run), FfnTrainable(run, tuned=False)
    ours, theirs = (task.parts["network"].variables for task in (fast, plain))
    # Where rounding carries one activation across 0, a gradient changes by some thousandths.
    # Biases far from 0 rule that out. The second step must also find nothing left of the first.
    for step, (bias, tolerance) in enumerate([(0, 1e-2), (1, 1e-4)]):
        for one, other in zip(ours, theirs, strict=True):
            signs = np.resize([1, -1], one.shape) * (len(one.shape) == 1)
            spread = 0.002 if bias else 0.05
            one.assign(other.assign(rng.normal(bias * signs, spread, one.shape)))
        image = rng.normal(size=(2, *run.model.fov, 1 + run.model.membrane)).astype("f4")
        canvas, truth, importance = rng.random((3, 2, *run.model.fov, 1), "f4")
        batch = Batch(image, canvas, truth < 0.3, importance)
        found, expected = fast.gradients(batch, step), plain.gradients(batch, step)
        assert (found.gradient != expected.gradient).numpy().any()  # or TensorFlow made both
        np.testing.assert_allclose(found.outputs, expected.outputs, rtol=0, atol=1e-4)
        np.testing.assert_array_equal(fast.forward(batch), found.outputs)
        np.testing.assert_allclose(found.gradient, expected.gradient, rtol=0, atol=1e-4)
        for a, b in zip(split(found.gradient, ours), split(expected.gradient, ours), strict=True):
            assert np.linalg.norm(a - b) < tolerance * np.linalg.norm(b)


@pytest.mark.parametrize(
    "model",
    [{"norm": "batch"}, {"output_fov": 17}, {"network": "multiscale"}, {"fov": [1, 33, 33]}],
)
def test_other_networks_stay_with_tensorflow(model):
    assert not winograd.suits(FfnRun(model={"fov": 33, "features": 32, **model}).model)
