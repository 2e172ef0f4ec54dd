import keras
import numpy as np
import pytest
import tensorflow as tf

from ffnflow.artifacts.checkpoints import model_weights
from ffnflow.errors import UserError
from ffnflow.settings.training import OptimizerSettings, ScheduleSettings
from ffnflow.training.learner import Learner
from ffnflow.training.schedule import Schedule
from ffnflow.training.trainable import Part

GRADIENTS = np.float32(
    [[3, -4, 0.5], [1, 2, -0.25], [-2, 0.1, 1]]
)  # two for a kernel, one for a bias


def schedule(workers=1, batch_size=1, steps=1000, **settings):
    return Schedule(
        ScheduleSettings(**{"warmup_steps": 0, "decay": "none"} | settings),
        workers,
        batch_size,
        steps,
    )


def learn(gradients, **settings):
    network = keras.Sequential(
        [keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="zeros")]
    )
    optimizer = OptimizerSettings(**{"learning_rate": 0.1, "clip_global_norm": 0} | settings)
    learner = Learner({"network": Part(network, optimizer)}, schedule())
    for step, gradient in enumerate(gradients):
        learner.apply("network", tf.constant(gradient), step)
    return np.concatenate([array.ravel() for array in model_weights(learner.state()).values()])


@pytest.mark.parametrize("name", ["sgd", "momentum", "adagrad", "adam", "rmsprop"])
def test_optimisers_follow_their_formulas(name):
    expected, first, second = np.zeros((3, 3))
    for t, g in enumerate(GRADIENTS, 1):
        if name == "sgd":
            change = g
        elif name == "momentum":
            change = first = 0.5 * first + g
        elif name == "adagrad":
            second = second + g**2
            change = g / np.sqrt(0.1 + second)
        elif name == "adam":
            first, second = 0.8 * first + 0.2 * g, 0.9 * second + 0.1 * g**2
            change = first / (1 - 0.8**t) / np.sqrt(second / (1 - 0.9**t))
        else:
            second = 0.7 * second + 0.3 * g**2
            change = first = 0.5 * first + g / np.sqrt(second)
        expected = expected - 0.1 * change
    found = learn(GRADIENTS, name=name, momentum=0.5, beta1=0.8, beta2=0.9, rmsprop_decay=0.7)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("setting", "clipped"),
    [
        ({"clip_value": 0.7}, [0.7, -0.7, 0.5]),
        ({"clip_norm": 1}, [0.6, -0.8, 0.5]),
        ({"clip_global_norm": 1}, GRADIENTS[0] / np.sqrt(25.25)),
    ],
)
def test_clipping(setting, clipped):
    np.testing.assert_allclose(
        learn(GRADIENTS[:1], name="sgd", **setting), -0.1 * np.array(clipped), 1e-5
    )


def test_the_model_is_the_moving_average():
    average = np.zeros(3)
    for t, weights in enumerate(np.cumsum(-0.1 * GRADIENTS, axis=0), 1):
        average += (1 - min(0.2, t / (t + 9))) * (weights - average)
    np.testing.assert_allclose(learn(GRADIENTS, name="sgd", average_decay=0.2), average, 1e-5)


def test_a_gradient_that_is_not_finite_ends_the_run():
    with pytest.raises(UserError, match="not finite at step 2"):
        learn(np.float32([[1, 1, 1], [1, np.inf, 1]]), clip_value=1)


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"scaling": "none"}, {0: 1}),
        ({"scaling": "linear"}, {0: 4}),
        ({"scaling": "sqrt"}, {0: 2}),
        ({"scaling": "linear_batch"}, {0: 36}),
        ({"scaling": "sqrt_batch"}, {0: 6}),
        ({"scaling": "linear", "warmup_steps": 100}, {0: 1, 50: 2.5, 100: 4}),
        ({"scaling": "linear", "warmup_steps": 100, "warmup": "from_zero"}, {0: 0, 50: 2, 100: 4}),
        ({"scaling": "linear", "warmup_steps": 100, "warmup": "hold"}, {0: 1, 100: 1, 101: 4}),
        ({"warmup_steps": None}, {0: 0, 15: 0.5, 30: 1}),
        ({"decay": "cosine", "warmup_steps": 200}, {200: 1, 600: 0.505, 1000: 0.01, 5000: 0.01}),
        (
            {"decay": "exponential", "decay_steps": 100, "decay_factor": 0.25},
            {50: 0.5, 200: 1 / 16},
        ),
        (
            {"decay": "exponential", "decay_steps": 100, "decay_factor": 0.25, "warmup_steps": 100},
            {50: 0.25},
        ),
        (
            {"decay": "staircase", "decay_steps": 100, "decay_factor": 0.25},
            {99: 1, 100: 0.25, 250: 1 / 16},
        ),
    ],
)
def test_rates_equal_their_formulas(settings, factors):
    rates = schedule(workers=4, batch_size=9, **settings)
    assert {step: rates.factor(step) for step in factors} == pytest.approx(factors)
