"""Time and peak memory of `ffnflow predict` on a volume, and on one ten times as large.

usage: python benchmarks/prediction.py MODEL data/vnc/stack1.h5

MODEL is a saved mask model, such as that of config/examples/vnc_mask.yaml.
"""

import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
from measure import FFNFLOW, measure


def main(model: str, volume: str) -> None:
    with h5py.File(volume) as file:
        image = file["raw"][:16, :512, :512]
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for repeats in ((1, 1, 1), (5, 1, 2)):
            path, larger = Path(folder, "image.h5"), np.tile(image, repeats)
            with h5py.File(path, "w") as file:
                file.create_dataset("raw", data=larger, chunks=(1, 256, 256))
            results.append(usage := measure(FFNFLOW, "predict", model, path, f"{folder}/out.zarr"))
            print(f"{larger.shape}: {usage.seconds:.1f} s, {usage.peak_mb:.0f} MB")
    small, large = results
    print(
        f"Time × {large.seconds / small.seconds:.2f}, memory × {large.peak_mb / small.peak_mb:.2f}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
