"""Shape arithmetic against Keras, and each loss against its formula."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, log_softmax, softmax

from ffnflow.models.dense import build_networks
from ffnflow.models.unet import UNetBuilder
from ffnflow.settings.mask import MaskLoss
from ffnflow.settings.mask_networks import CLASSIFIERS, PatchClassifier, UNet
from ffnflow.settings.unets import PRESETS
from ffnflow.tasks.mask.losses import class_loss
from ffnflow.tasks.mask.outputs import class_probabilities, classes_of


def keras_output(layout, size):
    return UNetBuilder(layout, 2)(keras.Input((*size, 1))).shape[1:4]


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("name", PRESETS)
def test_the_shape_arithmetic_of_each_preset_agrees_with_keras(name, padding):
    layout = UNet(network=name, width=0.01, padding=padding).layout
    wanted = np.random.default_rng(len(name)).integers(1, 300, 3).tolist()
    size = [layout.nearest_sizes(n, axis)[1] for axis, n in enumerate(wanted)]
    assert keras_output(layout, size) == tuple(map(layout.output_size, size, range(3)))


def test_the_sizes_that_the_originals_take():
    def usable(name, axis, sizes):
        return [size for size in sizes if PRESETS[name].output_size(size, axis)]

    assert usable("unet", 0, range(30)) == [8, 16, 24]
    assert usable("unet_dtu_2", 2, range(100)) == [27, 54, 81]
    assert usable("unet_dtu_2", 0, range(10)) == [3, 6, 9]
    assert usable("unet_dtu_2_pad_concat", 2, [127, 128, 218]) == [128, 218]
    assert usable("unet_dtu_2_pad_concat", 0, [12, 22, 23]) == [12, 23]


def test_weights_are_counted_without_building_them():
    assert PRESETS["unet_dtu_2"].weights() == pytest.approx(260e6, rel=0.02)
    settings = UNet(network="unet_dtu_2", width=0.02).resolved()
    network, _ = build_networks(settings, settings.training_window)
    kernels = [w for w in network.weights if w.name == "kernel" and "head" not in w.path]
    assert settings.layout.weights() == sum(np.prod(kernel.shape) for kernel in kernels)


def test_a_level_of_one_section_has_no_weights_that_could_never_learn():
    assert UNet(fov=(8, 16, 8)).layout.kernels == ((3, 3, 3),) * 3 + ((1, 3, 1),)


@pytest.mark.parametrize("fov", [(22, 24, 30), (1, 23, 22)])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_patch_classifier_gives_its_label_one_verdict(name, fov):
    settings = PatchClassifier(network=name, fov=fov, label_size=(1, 2, 3), num_classes=4)
    network, _ = build_networks(settings, settings.window())
    rng = np.random.default_rng(0)
    network.set_weights([rng.normal(0, 0.1, array.shape) for array in network.get_weights()])
    output = network(rng.normal(size=(2, *fov, 1))).numpy()
    assert output.shape == (2, 1, 2, 3, 4)
    assert (output == output[:, :1, :1, :1]).all() and (output[0] != output[1]).all()


def example(channels):
    rng, shape = np.random.default_rng(channels), (2, 3, 4, 5)
    weights = rng.uniform(0.5, 2, shape) * (rng.random(shape) < 0.8)
    labels = np.minimum(rng.geometric(0.6, shape) - 1, max(channels - 1, 1)).astype(np.uint8)
    return rng.normal(size=(*shape, channels)).astype("f4"), labels, weights.astype("f4")


def formula(name, x, labels, weights):
    channels = x.shape[-1]
    target = labels[..., None] * 1.0 if channels == 1 else np.eye(channels)[labels]
    if name == "dice":
        p, w = expit(x) if channels == 1 else softmax(x, -1), weights[..., None]
        each = 2 * (w * target * p).sum((0, 1, 2, 3)) / (w * (target + p)).sum((0, 1, 2, 3))
        return 1 - each.mean()
    voxels = {
        "mse": ((x - (target - 0.5)) ** 2).mean(-1),
        "bce": -(target * np.log(expit(x)) + (1 - target) * np.log(expit(-x))).mean(-1),
        "softmax": -((target * 0.95 + 0.05 / channels) * log_softmax(x, -1)).sum(-1),
    }[name]
    return (weights * voxels).sum() / np.count_nonzero(weights)


LOSSES = [(name, channels) for name in ("mse", "bce", "dice") for channels in (1, 3)]
LOSSES.append(("softmax", 3))


@pytest.mark.parametrize("weighting", ["volume", "class_weights", "balance"])
@pytest.mark.parametrize(("name", "channels"), LOSSES)
def test_each_loss_matches_its_formula(name, channels, weighting):
    x, labels, weights = example(channels)
    settings, of_class = MaskLoss(), np.ones(max(channels, 2))
    if weighting == "class_weights":
        of_class = np.array([0.5, 100, 0])[: len(of_class)]
        settings = MaskLoss(class_weights=of_class.tolist())
    elif weighting == "balance":
        voxels = np.bincount(labels[weights > 0])
        settings, of_class = MaskLoss(balance=True), voxels.mean() / voxels
    ours = class_loss(name, settings, *map(tf.constant, (x, labels, weights)))
    theirs = formula(name, x, labels, weights * of_class[labels])
    assert float(ours) == pytest.approx(theirs, rel=1e-3 if settings.balance else 1e-5)


@pytest.mark.parametrize(("name", "channels"), LOSSES)
def test_a_batch_without_truth_teaches_nothing(name, channels):
    x, labels, weights = map(tf.constant, example(channels))
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = class_loss(name, MaskLoss(balance=True), x, labels, 0 * weights)
    assert np.isfinite(loss) and not tape.gradient(loss, x).numpy().any()


@pytest.mark.parametrize("name", ["mse", "bce", "dice"])
def test_a_single_output_has_its_threshold_at_zero(name):
    outputs = tf.constant([[-0.01], [0.01]])
    assert classes_of(outputs).numpy().tolist() == [0, 1]
    assert class_probabilities(outputs, name).numpy().argmax(-1).tolist() == [0, 1]
