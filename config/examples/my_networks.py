"""A network of one's own, as networks.yaml names it."""

import keras


def valid_stack(image, canvas, layers=3, features=16):
    """Maps Keras tensors of (n, z, y, x, channels) to the change in the canvas's logits.

    Each unpadded convolution takes 2 from the size, which `output_fov` has to state.
    """
    x = keras.ops.concatenate([image, keras.ops.tanh(canvas / 2)], axis=-1)
    for _ in range(layers):
        x = keras.layers.Conv3D(features, 3, activation="relu")(x)
    return keras.layers.Conv3D(1, 1)(x)
