"""Networks with outputs for each voxel: (n, z, y, x, 1) to (n, *window.output, outputs)."""

import keras

from ffnflow.geometry import Window
from ffnflow.models.classifiers import classify_patch
from ffnflow.models.custom import call_network
from ffnflow.models.unet import UNetBuilder, crop
from ffnflow.settings.dense import AnyUNet, CustomDenseNetwork, DenseNetwork
from ffnflow.settings.mask_networks import PatchClassifier


def build_networks(settings: DenseNetwork, window: Window) -> tuple[keras.Model, keras.Model]:
    """The network for training, and one with the same variables that predicts `window`."""
    if isinstance(settings, AnyUNet):
        unet = UNetBuilder(settings.layout, settings.outputs)

        def sized(sizes: Window) -> keras.Model:
            image = keras.Input((*sizes.input, 1), name="image")
            return keras.Model(image, crop(unet(image), sizes.output))

        return sized(settings.training_window), sized(window)
    image = keras.Input((*window.input, 1), name="image")
    if isinstance(settings, PatchClassifier):
        output = classify_patch(settings, image)
    else:
        assert isinstance(settings, CustomDenseNetwork)
        shape = (*window.output, settings.outputs)
        output = call_network(settings.network, [image], settings.arguments, shape, "label_size")
    network = keras.Model(image, output)
    return network, network
