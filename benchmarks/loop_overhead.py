"""The share of the loop's time that is not the network's step, with all hooks at their defaults.

usage: python benchmarks/loop_overhead.py data/fib25/training_sample2.h5 [STEPS]

The network's step is the gradient and its application. The rest is waiting for examples, moving
and scoring canvases, and the hooks.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import yaml

NETWORKS = {
    "standard, depth 5, 16 features, FOV 17": {"fov": 17, "depth": 5, "features": 16},
    "multiscale, FOV 25": {"network": "multiscale", "fov": 25},
}


def main(volume: str, steps: str = "300") -> None:
    path = Path(volume).resolve()
    row = {"name": "a", "role": "train", "image": f"{path}:raw", "labels": f"{path}:labels"}
    for name, model in NETWORKS.items():
        with tempfile.TemporaryDirectory() as folder:
            config = {"volumes": [row], "runs": {"timed": {"steps": int(steps), "model": model}}}
            Path(folder, "config.yaml").write_text(yaml.safe_dump(config))
            command = [Path(sys.executable).with_name("ffnflow"), "run", "config.yaml", "train"]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            timing = pd.read_csv(next(Path(folder).rglob("timing.csv"))).iloc[0]
        outside = 1 - timing.network_share
        print(f"{name}: {1000 * timing.mean_seconds:.0f} ms a step, {outside:.1%} outside")


if __name__ == "__main__":
    main(*sys.argv[1:])
