"""CPU time and peak memory of whole commands on FIB-25: partitions, and uncapped coordinates.

usage: python benchmarks/sampling.py data/fib25/training_sample2.h5
"""

import sys
import tempfile

from measure import FFNFLOW, measure


def main(volume: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        stages = {
            "compute_partitions": [
                f"--input_volume={volume}:labels",
                f"--output_volume={folder}/partitions.h5:classes",
                "--lom_radius=24,24,24",
            ],
            "build_coordinates": [
                f"--partition_volumes=fib25:{folder}/partitions.h5:classes",
                f"--coordinate_output={folder}/coordinates",
                "--margin=24,24,24",
            ],
        }
        reading = f"import h5py; h5py.File({volume!r})['labels'][:]"
        yardstick = min(measure(sys.executable, "-c", reading) for _ in range(3)).cpu_seconds
        print(f"Starting Python and reading the labels: {yardstick:.2f} CPU-s\n")
        print(f"{'command':20}{'CPU-s':>8}{'× reading':>12}{'peak MB':>10}")
        for name, flags in stages.items():
            measure(FFNFLOW, "compat", name, *flags)  # Numba compiles once for an installation
            seconds, _, peak = sorted(measure(FFNFLOW, "compat", name, *flags) for _ in range(3))[1]
            print(f"{name:20}{seconds:8.2f}{seconds / yardstick:12.1f}{peak:10.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
