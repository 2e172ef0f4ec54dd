"""The compact network, its fast blocks, its optimiser, and averaging over flips."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage

from ffnflow.geometry import Window
from ffnflow.inference.tiling import averaged_over_flips
from ffnflow.models import compact, weights
from ffnflow.models.dense import build_networks
from ffnflow.models.winograd_block import winograd_block
from ffnflow.settings.affinity_networks import CompactAffinityNetwork
from ffnflow.training.muon import Muon, orthogonalised


def plain_block(x, first, first_bias, second, second_bias):
    inner = tf.nn.conv3d(tf.nn.relu(x), first, [1] * 5, "SAME") + first_bias
    return x + tf.nn.conv3d(tf.nn.relu(inner), second, [1] * 5, "SAME") + second_bias


@pytest.mark.parametrize(("shape", "threads"), [((2, 4, 5, 20, 32), 1), ((1, 7, 3, 2, 64), 2)])
def test_a_winograd_block_and_its_gradients_equal_tensorflows(shape, threads, monkeypatch):
    monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: threads)
    rng, features = np.random.default_rng(threads), shape[-1]
    sizes = [shape, *[(3, 3, 3, features, features), (features,)] * 2]
    spreads = [1, 0.05, 0.5, 0.05, 0.5]
    given = [
        tf.constant(rng.normal(0, s, n), "float32") for s, n in zip(spreads, sizes, strict=True)
    ]
    direction, results = rng.normal(size=shape).astype(np.float32), []
    for block in (winograd_block, plain_block):
        with tf.GradientTape() as tape:
            tape.watch(given)
            output = block(*given)
            loss = tf.reduce_sum(direction * output)
        results.append([output, *tape.gradient(loss, given)])
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


def test_cells_hold_their_own_voxels():
    voxels, cell = np.random.default_rng(0).normal(size=(2, 4, 6, 8, 3)).astype("f4"), (2, 3, 4)
    cells = compact.to_cells(voxels, cell).numpy()
    assert (cells[1, 1, 0, 1] == voxels[1, 2:4, 0:3, 4:8].ravel()).all()
    assert (compact.to_voxels(cells, cell).numpy() == voxels).all()


@pytest.mark.parametrize(("fov", "flat"), [((13, 22, 31), 0), ((13, 22, 31), 1), ((1, 21, 18), 0)])
def test_any_fov_works_and_the_fast_path_changes_nothing(fov, flat, monkeypatch):
    model = CompactAffinityNetwork(fov=fov, channels=(32, 8), flat_pools=flat)
    model = model.resolved_for((10, 10, 10))
    network, rng = build_networks(model, model.training_window)[0], np.random.default_rng(0)
    arrays = {k: rng.normal(0, 0.05, v.shape) for k, v in weights.values(network.weights).items()}
    weights.assign(network.weights, arrays, "")
    image = rng.normal(size=(2, *fov, 1)).astype(np.float32)
    fast = tf.function(network)(image).numpy()
    compiled = tf.function(lambda x: network(x), jit_compile=True)(image)  # as on a GPU
    monkeypatch.setattr(compact, "_FEWEST_FOR_WINOGRAD", np.inf)
    assert fast.shape == (2, *fov, model.outputs) and fast.std() > 0.01
    np.testing.assert_allclose(fast, network(image), atol=1e-5)
    np.testing.assert_allclose(fast, compiled, atol=1e-5)
    kernels = [v.size for k, v in arrays.items() if "kernel" in k and k[:4] not in ("stem", "head")]
    assert model.weight_count == sum(kernels)


@pytest.mark.parametrize("shape", [(200, 16), (16, 70)])
def test_orthogonalising_keeps_the_directions_and_evens_their_lengths(shape):
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    matrix = left * np.geomspace(1, 0.01, 16) @ right
    lengths = left.T @ orthogonalised(tf.constant(matrix, "float32")).numpy() @ right.T
    np.testing.assert_allclose(lengths, np.diag(np.diag(lengths)), atol=1e-2)
    assert np.diag(lengths).min() > 0.65 and np.diag(lengths).max() < 1.25


def test_muon_is_adam_but_for_hidden_kernels():
    shapes = {"hidden": (3, 16, 16), "bias": (16,), "stem": (8, 1, 16), "head": (16, 16)}
    rng, steps = np.random.default_rng(0), []
    gradients = [tf.constant(rng.normal(size=shape), "float32") for shape in shapes.values()]
    for optimizer in (Muon(0.1), keras.optimizers.Adam(0.1)):
        variables = []
        for name, shape in shapes.items():
            with keras.name_scope(name):
                variables.append(keras.Variable(np.zeros(shape, np.float32), name="kernel"))
        optimizer.apply(gradients, variables)
        steps.append([variable.numpy() for variable in variables])
    for ours, adams in zip(steps[0][1:], steps[1][1:], strict=True):
        np.testing.assert_array_equal(ours, adams)
    wanted = -0.1 * 0.2 * 48**0.5 * orthogonalised(tf.reshape(gradients[0], (48, 16)))
    np.testing.assert_allclose(steps[0][0].reshape(48, 16), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("flips", "size"), [(2, (12, 13, 16)), (4, (11, 12, 15)), (8, (12, 13, 15))]
)
def test_flips_leave_a_symmetric_function_as_it_is(flips, size):
    offsets = [(-1, 0, 0), (0, 2, 0), (0, 0, -3), (0, 1, -1), (0, 0, 0)]
    window, image = Window(size, (5, 6, 9)), np.random.default_rng(0).random((2, *size, 1), "f4")

    def products(batch):
        others = (np.roll(batch, np.negative(offset), (1, 2, 3)) for offset in offsets)
        return np.concatenate([batch * other for other in others], axis=-1)[:, *window.middle]

    averaged = averaged_over_flips(products, window, flips, offsets)(image)
    np.testing.assert_allclose(averaged, products(image), rtol=1e-5)


def test_all_flips_make_a_lopsided_function_symmetric():
    window, image = Window((5, 6, 7), (3, 4, 5)), np.random.default_rng(0).random((1, 5, 6, 7, 1))

    def corner(batch):
        return batch[:, :3, :4, :5]

    corners = np.zeros((3, 3, 3))
    corners[::2, ::2, ::2] = 1 / 8
    wanted = ndimage.correlate(image[0, ..., 0], corners)[window.middle]
    np.testing.assert_allclose(
        averaged_over_flips(corner, window, 8)(image)[0, ..., 0], wanted, 1e-5
    )
