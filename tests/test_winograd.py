import numpy as np
import pytest

from ffnflow.models import weights, winograd
from ffnflow.models.ffn import build_network
from ffnflow.models.flood_network import flood_network
from ffnflow.settings.ffn import FfnRun


@pytest.mark.parametrize(
    ("model", "threads"),
    [
        ({"fov": [9, 11, 13]}, 1),
        ({"fov": [13, 15, 9], "activation": "leaky_relu", "canvas_input": "tanh"}, 2),
        ({"fov": [11, 13, 17], "membrane": True, "features": 64}, 9),
    ],
)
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


@pytest.mark.parametrize(
    "model",
    [{"norm": "batch"}, {"output_fov": 17}, {"network": "multiscale"}, {"fov": [1, 33, 33]}],
)
def test_other_networks_stay_with_tensorflow(model):
    assert not winograd.suits(FfnRun(model={"fov": 33, "features": 32, **model}).model)
