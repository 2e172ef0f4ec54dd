"""`ffnflow segment --block` on a volume and on one ten times as large, and the pilot's estimate.

usage: python benchmarks/blocks.py MODEL data/fib25/training_sample2.h5
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
from measure import FFNFLOW, measure

BLOCK = "--block=48,64,64"


def main(model: str, volume: str) -> None:
    with h5py.File(volume) as file:
        image, size = file["raw"][:48, :128, :128], file["raw"].attrs["resolution"]
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for times, more in ((1, (0, 0, 0)), (10, (4 * 48, 0, 128))):
            path, output = Path(folder, f"{times}.h5"), Path(folder, f"{times}.zarr")
            with h5py.File(path, "w") as file:
                larger = np.pad(image, [(0, n) for n in more], "symmetric")
                file.create_dataset("raw", data=larger, chunks=True).attrs["resolution"] = size
            results.append(
                usage := measure(*(command := [FFNFLOW, "segment", model, path, output, BLOCK]))
            )
            print(f"{larger.shape}: {usage.seconds:.1f} s, {usage.peak_mb:.0f} MB")
        sizes = [file.stat().st_size for file in output.rglob("*") if file.is_file()]
        said = subprocess.run(
            [*command, "--pilot"], check=True, capture_output=True, text=True
        ).stdout
    small, large = results
    print(
        f"Time × {large.seconds / small.seconds:.2f}, memory × {large.peak_mb / small.peak_mb:.2f}"
    )
    seconds = 3600 * sum(map(float, re.findall(r"(\S+) hours", said)))
    gigabytes, files = re.findall(r"(\S+) GB in (\S+) files", said)[0]
    print(
        f"The pilot's estimate over the truth: time × {seconds / large.seconds:.2f}, disk × "
        f"{float(gigabytes) * 1e9 / sum(sizes):.2f}, files × {int(files) / len(sizes):.2f}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
