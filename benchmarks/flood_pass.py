"""One pass of a saved standard FFN on one core: TensorFlow with oneDNN, and Winograd's method.

usage: python benchmarks/flood_pass.py MODEL
"""

import sys
import time
from pathlib import Path

import numpy as np

import ffnflow  # noqa: F401  (it turns oneDNN on, before TensorFlow is imported)

# isort: split
import tensorflow as tf

from ffnflow.io.models import read_card, read_weights
from ffnflow.models.flood_network import flood_network
from ffnflow.settings.ffn import FfnRun


def main(folder: str) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    model, arrays = read_card(Path(folder)).model, read_weights(Path(folder))
    image = np.random.default_rng(0).normal(size=(*model.fov, 1)).astype(np.float32)
    canvas, seconds = np.full(model.fov, -3, np.float32), {}
    for name, tuned in (("oneDNN", False), ("Winograd", True)):
        network = flood_network(model, FfnRun(model=model).geometry, arrays, tuned)
        network(image, canvas)  # compiles
        started = time.process_time()
        for _ in range(10):
            network(image, canvas)
        seconds[name] = (time.process_time() - started) / 10
        print(f"{name}: {1000 * seconds[name]:.0f} CPU-ms")
    print(f"× {seconds['oneDNN'] / seconds['Winograd']:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
