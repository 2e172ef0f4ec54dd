"""Accuracy for the same labels and minutes, on two cores: our defaults, and torch-em with waterz.

The splits are those of config/examples. Each row is the mean and range over the seeds.
"""

import argparse
import functools
import json
import os
import shutil
import statistics
from contextlib import chdir
from pathlib import Path

import h5py
import numpy as np
import yaml
from measure import FFNFLOW, measure, print_header, print_row

from ffnflow.metrics.overlaps import Overlaps, segmentation_scores
from ffnflow.metrics.skeletons import count_edges, pieces_of_objects, skeleton_scores, skeletonise
from ffnflow.settings.volumes import box_in

HERE = Path(__file__).resolve().parent
EXAMPLES = {"FIB-25": "fib25_affinity", "AC4": "ac4_affinity"}
CORES = 2
_TUNING_PARTS = 8  # the peer's rate is chosen on validation, in runs this many times as short


def volumes_of(example, data):
    rows = yaml.safe_load((HERE.parent / f"config/examples/{example}.yaml").read_text())["volumes"]
    for row in rows:
        row |= {key: str(data / row[key].removeprefix("data/")) for key in ("image", "labels")}
    return rows


def write_parts(rows):
    """A file for each role, which the peer reads, and which both are scored against."""
    for row in rows:
        with (
            h5py.File(row["image"].split(":")[0]) as whole,
            h5py.File(f"{row['role']}.h5", "w") as part,
        ):
            slices = box_in(row["box"], whole["raw"].shape).slices
            for name in ("raw", "labels"):
                array = part.create_dataset(name, data=whole[name][slices])
                array.attrs["resolution"] = whole["raw"].attrs["resolution"]


def scores(role, segmentation):
    """As the workflow scores its own: with run lengths along the skeletons of the labels."""
    with h5py.File(f"{role}.h5") as truth, h5py.File(segmentation) as found:
        labels, segments = truth["labels"][:].astype(np.uint64), found["labels"][:]
        size = tuple(truth["labels"].attrs["resolution"].tolist())
    skeletons = skeletonise(labels, size)
    at_nodes, pieces = segments[tuple(skeletons.voxels.T)], pieces_of_objects(labels, skeletons)
    lengths = skeleton_scores(count_edges(skeletons, at_nodes, size, set(), pieces))
    return segmentation_scores(Overlaps.of(labels, segments).counts()) | lengths


def kept(trial):
    """A trial's row is saved, so that the benchmark can be stopped, or run in parts."""

    @functools.wraps(trial)
    def row_of(given, *settings):
        name = "-".join(map(str, (trial.__name__, *settings)))
        if not (path := Path(f"{name}.json")).exists():
            shutil.rmtree(name, ignore_errors=True)
            path.write_text(json.dumps(trial(given, Path(name), *settings)))
        return json.loads(path.read_text())

    return row_of


@kept
def ours(rows, folder, task, minutes, seed):
    files = [f"--{key}={rows[0][key]}" for key in ("image", "labels")]
    options = f"--task={task}", f"--minutes={minutes}", "--no-starter"
    measure(FFNFLOW, "init", folder, *files, *options, cores=CORES)
    with chdir(folder):
        config = yaml.safe_load(Path("config.yaml").read_text())
        Path("config.yaml").write_text(yaml.dump(config | {"volumes": rows, "random_seed": seed}))
        usage = measure(FFNFLOW, "run", "config.yaml", cores=CORES)
    found = folder / "results/runs/neurons/segmentations"
    scored = {row["role"]: scores(row["role"], found / f"{row['name']}.h5") for row in rows[1:]}
    return scored | {"cpu_minutes": usage.cpu_seconds / 60, "minutes": usage.seconds / 60}


@kept
def peer(python, folder, rate, minutes, seed):
    folder.mkdir()
    options = f"--cpu-minutes={minutes * CORES}", f"--rate={rate}", f"--seed={seed}"
    usage = measure(python, HERE / "peer.py", folder, *options, cores=CORES)
    scored = {path.stem: scores(path.stem, path) for path in folder.glob("*.h5")}
    return scored | {"cpu_minutes": usage.cpu_seconds / 60}


def best_rate(python, rates, minutes):
    if len(rates) == 1:
        return rates[0]
    return min(rates, key=lambda rate: peer(python, rate, minutes, 0)["validation"]["voi"])


def print_runs(volume, role, tool, runs):
    def spread(values, digits):
        mean, low, high = (f"{f(values):.{digits}f}" for f in (statistics.mean, min, max))
        return f"{mean} ({low} to {high})" if len(values) > 1 else mean

    print_row(
        f"{volume}, {role}",
        tool,
        len(runs),
        spread([run[role]["voi"] for run in runs], 2),
        spread([run[role]["normalised_run_length"] for run in runs], 3),
        spread([run["cpu_minutes"] for run in runs], 1),
        spread([run["minutes"] for run in runs], 1) if "minutes" in runs[0] else "",
    )


def compare(volume, rows, options):
    role, seeds, python = rows[-1]["role"], range(options.seeds), options.peers
    for task, budgets in (("affinity", options.minutes), ("ffn", options.ffn_minutes)):
        for minutes in budgets:
            runs = [ours(rows, task, minutes, seed) for seed in seeds]
            print_runs(volume, role, f"ffnflow, {task}, {minutes} minutes", runs)
    for minutes in options.peer_minutes if python else ():
        rate = best_rate(python, options.rates, minutes / _TUNING_PARTS)
        runs = [peer(python, rate, minutes, seed) for seed in seeds]
        print_runs(volume, role, f"torch-em at {rate:g} with waterz, {minutes} minutes", runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, default="data", help="holds fib25/ and ac4/, as in docs/credits.md")
    add("--folder", type=Path, required=True, help="finished runs in it are reused")
    add("--volumes", nargs="+", choices=EXAMPLES, default=list(EXAMPLES))
    add("--minutes", type=int, nargs="*", default=[20, 4], help="for affinities")
    add("--ffn-minutes", type=int, nargs="*", default=[40])
    add("--peer-minutes", type=int, nargs="*", default=[20])
    add("--seeds", type=int, default=3)
    add("--peers", type=os.path.abspath, help="the Python that has torch-em and waterz")
    add("--rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3], help="for the peer")
    options = parser.parse_args()
    print_header("Volume", "Tool", "Seeds", "VOI", "Run length", "CPU minutes", "Minutes")
    for volume in options.volumes:
        rows, folder = volumes_of(EXAMPLES[volume], options.data.resolve()), options.folder / volume
        folder.mkdir(parents=True, exist_ok=True)
        with chdir(folder):
            write_parts(rows)
            compare(volume, rows, options)


if __name__ == "__main__":
    main()
