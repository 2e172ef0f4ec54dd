"""How a model's VOI moves when its volume is given with other grey values or voxels.

usage: python benchmarks/fitting.py MODEL data/fib25/training_sample2.h5 160:250
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
from scipy import ndimage

from ffnflow.evaluation.score import score

MARGIN = (0, 0), (0, 0), (0, 80)


def variants(raw, labels):
    """Each with its image, its truth, and its pixel's size beside the original's."""
    yield "as it is", raw, labels, 1
    yield "× 0.4 + 130, in float32", (raw * 0.4 + 130).astype(np.float32), labels, 1
    yield "× 257, in uint16", raw * np.uint16(257), labels, 1
    yield "from 0 to 1, in float32", raw / np.float32(255), labels, 1
    yield "× 0.4 + 130, rounded to uint8", np.rint(raw * 0.4 + 130).astype(np.uint8), labels, 1
    noise = np.random.default_rng(0).uniform(-1.25, 1.25, raw.shape).astype(np.float32)
    yield "with as much noise as that rounding adds", raw + noise, labels, 1
    yield "with a white margin", np.pad(raw, MARGIN, constant_values=255), np.pad(labels, MARGIN), 1
    finer = ndimage.zoom(raw, (1, 2, 2), order=1, mode="reflect", grid_mode=True)
    yield "pixels of half the size", finer, labels.repeat(2, 1).repeat(2, 2), 0.5


def voi_of(model, folder, image, truth, voxel_size):
    with h5py.File(path := folder / "em.h5", "w") as file:
        for name, array in (("raw", image), ("labels", truth)):
            file.create_dataset(name, data=array).attrs["resolution"] = voxel_size
    command = [Path(sys.executable).with_name("ffnflow"), "segment", model, f"{path}:raw"]
    subprocess.run([*command, folder / "out.h5"], check=True)
    scores = score(f"{path}:labels", str(folder / "out.h5"), "fill")
    return scores["voi_split"] + scores["voi_merge"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("volume", help="an HDF5 file with `raw` and `labels`")
    parser.add_argument("sections", help="first:stop")
    arguments = parser.parse_args()
    sections = slice(*map(int, arguments.sections.split(":")))
    with h5py.File(arguments.volume) as file:
        raw, labels = file["raw"][sections], file["labels"][sections]
        size = file["raw"].attrs["resolution"]
    for name, image, truth, pixel in variants(raw, labels):
        with tempfile.TemporaryDirectory() as folder:
            voi = voi_of(arguments.model, Path(folder), image, truth, size * (1, pixel, pixel))
        print(f"| {name} | {voi:.3f} |", flush=True)


if __name__ == "__main__":
    main()
