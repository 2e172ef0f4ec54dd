"""Mixed precision: the layers compute in 16 bits, and weights and losses stay float32."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import keras
import tensorflow as tf

from ffnflow.runtime import devices
from ffnflow.settings.training import DenseOptimizer, Precision

# Small gradients vanish in float16, so the loss is scaled up as far as stays finite. Each step
# starts from the top, which leaves nothing for a checkpoint to remember.
_FLOAT16_SCALES = (2.0**15, 2.0**11, 2.0**7, 2.0**3, 1.0)


def precision_of(settings: DenseOptimizer) -> Precision:
    if settings.precision == "auto":
        return "mixed_bfloat16" if devices.has_bfloat16() else "float32"
    return settings.precision


@contextmanager
def layers_in(precision: Precision) -> Iterator[None]:
    keras.config.set_dtype_policy(precision)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def with_loss_scaling(
    learn: Callable[..., Sequence[tf.Tensor]], precision: Precision, xla: bool
) -> Callable[..., Sequence[tf.Tensor]]:
    """A step that lowers the scale until the gradient is finite.

    `learn` takes the scale first, and returns the gradient of the scaled loss first.
    """
    scales = list(map(tf.constant, _FLOAT16_SCALES if precision == "mixed_float16" else [1.0]))

    @tf.function(autograph=False, jit_compile=xla)
    def loss_and_gradient(scale: tf.Tensor, *inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        scaled, *others = learn(scale, *inputs)
        return tf.reduce_all(tf.math.is_finite(scaled)), scaled / scale, *others

    def step(*inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        for scale in scales:
            finite, *results = loss_and_gradient(scale, *inputs)
            if finite:
                break
        return results

    return step
