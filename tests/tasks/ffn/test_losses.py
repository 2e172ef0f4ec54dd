import numpy as np
import pytest
import tensorflow as tf
from scipy.optimize import linprog
from scipy.special import expit, logit
from support import Project, assert_same_arrays, trainable_of

from ffnflow.settings.ffn import FfnRun
from ffnflow.settings.losses import LossSettings
from ffnflow.tasks.ffn.losses import mask_loss
from ffnflow.tasks.ffn.stream import Batch

SHAPE = (2, 1, 13, 17, 1)
INSIDE = np.zeros(SHAPE, bool)
INSIDE[0, :, 3:9, 2:7], INSIDE[1, :, 5:8, 4:] = True, True
TARGET = np.where(INSIDE, 0.95, 0.05).astype("f4")
LOGITS = (logit(TARGET) / 2 + np.random.default_rng(0).normal(size=SHAPE)).astype("f4")
P, ONES = expit(LOGITS), np.ones(SHAPE, "f4")
CROSS_ENTROPY = -(TARGET * np.log(P) + (1 - TARGET) * np.log(1 - P))
TRACER = {"network": "tracer", "fov": [1, 13, 17], "deltas": [0, 3, 3], "depth": 2, "features": 4}


def loss_and_gradient(name, logits=LOGITS, target=TARGET, weights=ONES, step=0.0):
    logits = tf.constant(logits)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        settings = LossSettings(name=name, weight=0.5, alpha=0.01)
        loss = mask_loss(
            settings, logits, tf.constant(target), tf.constant(weights), tf.constant(step)
        )
    return float(loss), tape.gradient(loss, logits).numpy()


def slow_ssim(a, b, size):
    """The mean SSIM and the mean of its contrast-structure term, over Gaussian windows."""
    line = np.exp(-((np.arange(size) - (size - 1) / 2) ** 2) / (2 * 1.5**2))
    window, whole, structure = np.outer(line, line) / line.sum() ** 2, [], []
    for y, x in np.ndindex(a.shape[0] - size + 1, a.shape[1] - size + 1):
        u, v = a[y : y + size, x : x + size], b[y : y + size, x : x + size]
        mu, mv = (window * u).sum(), (window * v).sum()
        spread, shared = (
            (window * ((u - mu) ** 2 + (v - mv) ** 2)).sum(),
            (window * (u - mu) * (v - mv)).sum(),
        )
        structure.append((2 * shared + 0.03**2) / (spread + 0.03**2))
        whole.append(structure[-1] * (2 * mu * mv + 0.01**2) / (mu**2 + mv**2 + 0.01**2))
    return np.mean(whole), np.mean(structure)


def slow_ms_ssim(a, b):
    def halve(image):
        image = np.pad(image, [(0, n % 2) for n in image.shape], "edge")
        return image.reshape(len(image) // 2, 2, -1, 2).mean(axis=(1, 3))

    terms = (
        slow_ssim(a, b, 4)[1],
        slow_ssim(halve(a), halve(b), 4)[1],
        slow_ssim(halve(halve(a)), halve(halve(b)), 4)[0],
    )
    return np.prod(terms) ** (1 / 3)


def slow_distances(inside):
    places = np.argwhere(np.ones_like(inside))
    apart = np.linalg.norm(places[:, None] - places, axis=-1)
    flat = inside.ravel()
    return np.where(flat, 1 - apart[:, ~flat].min(1), apart[:, flat].min(1)).reshape(
        inside.shape
    ) / np.hypot(13, 17)


def each(function, *arrays):
    return [function(*(array[i, 0, ..., 0] for array in arrays)) for i in range(2)]


@pytest.mark.parametrize(("step", "a"), [(30.0, 0.7), (1000.0, 0.01)])
def test_losses_equal_their_formulas(step, a):
    ce = CROSS_ENTROPY.mean()
    expected = {
        "sigmoid_pixelwise": ce,
        "l1": abs(TARGET - P).mean(),
        "l1_continuity": ce
        + 0.5 * (abs(np.diff(P, axis=2)).sum() + abs(np.diff(P, axis=3)).sum()) / P.size,
        "ssim": a * ce - (1 - a) * np.mean(each(lambda p, t: slow_ssim(p, t, 11)[0], P, TARGET)),
        "ms_ssim": -np.mean(each(slow_ms_ssim, P, TARGET)),
        "boundary": a * ce
        + (1 - a) * np.mean(each(lambda p, inside: p * slow_distances(inside), P, INSIDE)),
    }
    assert {name: loss_and_gradient(name, step=step)[0] for name in expected} == pytest.approx(
        expected, abs=1e-4
    )


def test_the_transport_loss_equals_a_linear_programme():
    logits, target = (array[:1, :, 2:6, :5] for array in (LOGITS, TARGET))
    p, t = expit(logits).ravel().astype(float), target.ravel().astype(float)
    places = np.argwhere(np.ones((4, 5)))
    costs = np.linalg.norm(places[:, None] - places, axis=-1) / np.hypot(4, 5)
    sums = np.vstack([np.kron(np.eye(20), np.ones(20)), np.kron(np.ones(20), np.eye(20))])
    best = linprog(costs.ravel(), A_eq=sums, b_eq=np.r_[p / p.sum(), t / t.sum()]).fun
    found, _ = loss_and_gradient("ot", logits, target, np.ones_like(target))
    assert found == pytest.approx(best + abs(p.mean() - t.mean()), abs=1e-5)


@pytest.mark.parametrize(
    "name", ["sigmoid_pixelwise", "l1", "l1_continuity", "ssim", "ms_ssim", "boundary", "ot"]
)
def test_gradients_point_downhill_and_spare_unknown_voxels(name):
    weights = ONES.copy()
    weights[:, :, :4] = 0
    before, gradient = loss_and_gradient(name, weights=weights, step=50.0)
    assert not gradient[:, :, :4].any()
    assert (
        loss_and_gradient(name, LOGITS - 0.05 * np.sign(gradient), weights=weights, step=50.0)[0]
        < before
    )
    assert np.isfinite(loss_and_gradient(name, -LOGITS)[1]).all()  # anti-correlated masks
    task = trainable_of(FfnRun(model=TRACER, loss={"name": name}))  # and inside a graph
    assert np.isfinite(
        task.gradients(Batch(LOGITS, LOGITS, TARGET > 0.5, weights), 0).gradient
    ).all()


def test_object_weight_makes_the_network_bolder(project, neurites):
    bold = Project(project.folder / "bold", neurites).set_run(loss__object_weight=5)
    biases = [
        one.set_run(optimizer__name="sgd", optimizer__clip_global_norm=0)
        .train()
        .weights()["conv_lom/bias"]
        for one in (project, bold)
    ]
    assert biases[1] > 3 * biases[0] > 0


def adversarial(name, **adversary):
    return trainable_of(
        FfnRun(
            model=TRACER,
            loss={"name": name, "weight": 0.5, "adversary": {"update_every": 3} | adversary},
        )
    )


@pytest.mark.parametrize("name", ["adversarial", "adversarial_sce", "patchgan", "patchgan_sce"])
def test_the_ffn_is_scored_by_the_adversary(name):
    task = adversarial(name)
    verdicts = task.parts["adversary"].network(P).numpy()  # an untrained FFN returns its canvas
    fooling = np.logaddexp(0, -verdicts).mean()
    expected = CROSS_ENTROPY.mean() + 0.5 * fooling if name.endswith("sce") else fooling
    update = task.gradients(Batch(LOGITS, LOGITS, TARGET > 0.5, ONES), 1)
    assert update.counts["loss_sum"] == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("schedule", "turns"),
    [({"update_every": 3}, "annann"), ({"update_every": None, "ffn_update_every": 3}, "naanaa")],
)
def test_the_two_networks_take_turns(schedule, turns):
    task = adversarial("patchgan", **schedule)
    updates = [task.gradients(Batch(LOGITS, LOGITS, TARGET > 0.5, ONES), step) for step in range(6)]
    assert "".join(update.part[0] for update in updates) == turns


def test_label_smoothing_and_spectral_normalisation_take_effect():
    def loss(scale=1, **settings):
        task = adversarial("adversarial", **settings)
        kernel = task.parts["adversary"].network.get_layer("conv128").kernel
        kernel.assign(scale * kernel)
        return task.gradients(Batch(LOGITS, LOGITS, TARGET > 0.5, ONES), 0).counts[
            "adversary_loss_sum"
        ]

    assert (
        loss(smooth_labels=True, label_mean=1, label_stddev=0) == loss() != loss(smooth_labels=True)
    )
    assert loss(3, spectral_normalization=True) == pytest.approx(
        loss(spectral_normalization=True), rel=1e-5
    )
    assert loss(3) != pytest.approx(loss(), rel=1e-5)


def test_an_adversary_step_leaves_the_ffn_and_the_canvas_alone(project, neurites):
    resumed = Project(project.folder / "resumed", neurites)
    for one in (project, resumed):
        one.set_run(model=TRACER | {"norm": "batch"}, schedule={"warmup_steps": 0, "decay": "none"})
        one.set_run(loss={"name": "adversarial_sce", "adversary": {"update_every": 3}})
        one.set_run(steps=7, records={"checkpoint_steps": 1, "keep_recent": None})
    checkpoints = project.train().checkpoints()

    def changed(step):
        before, after = checkpoints.read(step)[1], checkpoints.read(step + 1)[1]
        return {
            name.removeprefix("learner/").split("/")[0]
            for name in before
            if not np.array_equal(before[name], after[name])
        }

    assert changed(3) == {"adversary"}
    assert changed(4) == {"network", "slots"}
    resumed.set_run(steps=2).train().set_run(steps=7).train()  # dropout's state is saved too
    assert_same_arrays(
        resumed.weights(kind="adversary/weights"), project.weights(kind="adversary/weights")
    )
