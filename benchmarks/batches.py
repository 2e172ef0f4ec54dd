"""The time to prepare one batch of pipeline A, here and in gunpowder, each in one thread.

usage: uv run --no-sync --with gunpowder python benchmarks/batches.py data/ac4/ac4.h5 [BATCHES]

Both read the same file, with the settings of config/examples/affinity_a.yaml. gunpowder is also
timed with the coarser deformation grid that its users often choose.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import gunpowder as gp

from ffnflow.artifacts.statistics import measure
from ffnflow.settings.affinity import AffinityRun
from ffnflow.settings.volumes import VolumeSource
from ffnflow.settings.yaml_files import read_yaml
from ffnflow.tasks.affinity.stream import AffinityStream
from ffnflow.training.examples import Examples, Slots

CONFIG = Path(__file__).parents[1] / "config/examples/affinity_a.yaml"


def seconds_each(prepare: Callable[[], object], batches: int) -> float:
    prepare()  # compiles, and fills caches
    times = []
    for _ in range(batches):
        started = time.perf_counter()
        prepare()
        times.append(time.perf_counter() - started)
    return statistics.fmean(times)


def ours(run: AffinityRun, volume: str, batches: int) -> float:
    source = VolumeSource(name="a", image=f"{volume}:raw", labels=f"{volume}:labels")
    examples = Examples({"a": measure(source).open()}, [])
    with closing(AffinityStream(run, examples, Slots(1), training=True)) as stream:
        return seconds_each(lambda: stream.feed(stream.next().targets), batches)


def theirs(run: AffinityRun, volume: str, batches: int, subsample: int) -> float:
    raw, labels, targets, weights = map(gp.ArrayKey, ("RAW", "LABELS", "TARGETS", "WEIGHTS"))
    elastic, intensity = run.augment.elastic, run.augment.intensity
    specs = {
        key: gp.ArraySpec(voxel_size=(1, 1, 1), interpolatable=key == raw) for key in (raw, labels)
    }
    pipeline = (
        gp.Hdf5Source(volume, {raw: "raw", labels: "labels"}, specs)
        + gp.Normalize(raw)
        + gp.RandomLocation()
        + gp.ElasticAugment(
            elastic.spacing,
            elastic.jitter,
            [math.radians(angle) for angle in elastic.rotation],
            prob_slip=elastic.prob_slip,
            prob_shift=elastic.prob_shift,
            max_misalign=elastic.max_misalign,
            subsample=subsample,
        )
        + gp.SimpleAugment(transpose_only=[1, 2])
        + gp.IntensityAugment(raw, *intensity.scale, *intensity.shift, z_section_wise=True)
        + gp.GrowBoundary(labels, steps=run.loss.grow_boundary, only_xy=True)
        + gp.AddAffinities(run.model.offsets, labels, targets)
        + gp.BalanceLabels(targets, weights)
    )

    def prepare() -> None:
        request = gp.BatchRequest()
        request.add(raw, run.model.fov)
        for key in (labels, targets, weights):
            request.add(key, run.model.label_size)
        pipeline.request_batch(request)

    with gp.build(pipeline):
        return seconds_each(prepare, batches)


def main(volume: str, batches: str = "8") -> None:
    run = AffinityRun(**read_yaml(CONFIG)["runs"]["em"] | {"backend": {}})
    run = run.model_copy(update={"model": run.model.resolved()})
    print(f"ffnflow: {(own := ours(run, volume, int(batches))):.3f} s")
    for subsample in (1, 8):
        other = theirs(run, volume, int(batches), subsample)
        name = f"gunpowder {version('gunpowder')}, subsample {subsample}"
        print(f"{name}: {other:.3f} s, × {other / own:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
