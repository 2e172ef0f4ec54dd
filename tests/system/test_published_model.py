import h5py
import numpy as np
import pandas as pd
import pytest
from support import ffnflow, trainable_of

from ffnflow.artifacts.models import read_card, read_weights
from ffnflow.artifacts.segmentations import read_graph
from ffnflow.artifacts.statistics import measure
from ffnflow.compat.checkpoint import import_checkpoint
from ffnflow.errors import UserError
from ffnflow.evaluation.patch_scorer import score_examples
from ffnflow.geometry import Box
from ffnflow.metrics.patches import logit
from ffnflow.models import weights
from ffnflow.segmentation.seeds import find_seeds
from ffnflow.settings.ffn import FfnRun
from ffnflow.settings.volumes import VolumeSource
from ffnflow.tasks.ffn.stream import Batch
from ffnflow.training.examples import Examples

FACTS = {"fov": 33, "deltas": 8, "mean": 128, "stddev": 33, "voxel_size": None}


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "any name.v1"
    ffnflow(
        *("import-checkpoint", data / "fib25_model/model.ckpt-27465036", folder),
        *("--fov", "33,33,33", "--deltas", "8,8,8", "--mean", 128, "--stddev", 33),
    )
    return folder


@pytest.fixture(scope="module")
def published(folder):
    card = read_card(folder)
    assert (card.model.depth, card.model.features, card.normalisation.mean) == (12, 32, 128)
    task = trainable_of(FfnRun(model=card.model))
    weights.assign(task.parts["network"].network.weights, read_weights(folder), folder)
    return task


def test_logits_match_the_original(published, data):
    raw = h5py.File(data / "fib25/training_sample2.h5")["raw"][109:142, 84:117, 124:157]
    image = ((raw.astype("f4") - 128) / 33)[None, ..., None]
    canvas = np.full_like(image, logit(0.05))
    canvas[0, 16, 16, 16] = logit(0.95)
    reference = np.load(data / "reference/fov_logits.npz")
    for name in ("first", "second"):
        canvas = published.forward(Batch(image, canvas, None, None))
        np.testing.assert_allclose(canvas[0, ..., 0], reference[name], rtol=0, atol=1e-3)


def test_patch_counts_match_the_original(published, data):
    reference = pd.read_csv(data / "reference/patch_counts.csv").to_dict("records")
    path = data / "fib25/training_sample2.h5"
    source = VolumeSource(
        name="v", image=f"{path}:raw", labels=f"{path}:labels", mean=128, stddev=33
    )
    centers = [("v", (row["z"], row["y"], row["x"])) for row in reference]
    finished = score_examples(published, Examples({"v": measure(source).open()}, centers), 2)
    for example, row in zip(finished, reference, strict=True):
        assert example.counts["fov_passes"] == row["fov_passes"]
        for key in ("tp", "fp", "fn", "tn"):
            assert abs(example.counts[key] - row[key]) <= 0.001 * 49**3
        assert example.counts["patch_loss_sum"] == pytest.approx(row["patch_loss"], abs=1e-3)


def test_seeds_and_flood_filling_match_the_original(folder, data, tmp_path):
    reference, path = np.load(data / "reference/flood_fill.npz"), data / "fib25/training_sample2.h5"
    image = (h5py.File(path)["raw"][80:152, 70:150, 90:178].astype("f4") - 128) / 33
    centers = Box.of_shape(image.shape).shrink((16, 16, 16))
    seeds = [seed for seed in find_seeds(image, (10, 10, 10), False).tolist() if seed in centers]
    assert seeds == reference["seeds"].tolist()
    options = "--box=80:152,70:150,90:178", "--no-pad"
    ffnflow("segment", folder, f"{path}:raw", tmp_path / "out.h5", *options)
    graph = read_graph(tmp_path / "out.h5")
    assert graph.seeds.tolist() == reference["origins"][:, 1:4].tolist()
    assert graph.tally["passes"] == 277
    assert (graph.fragments == reference["segmentation"]).mean() >= 0.999


def test_an_import_harms_nothing(data, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(UserError, match="other than a saved model"):
        import_checkpoint(str(data / "fib25_model/model.ckpt-27465036.index"), tmp_path, FACTS)
    with pytest.raises(UserError, match="Cannot read the checkpoint"):
        import_checkpoint(str(tmp_path / "gone"), tmp_path / "model", FACTS)
    assert [file.name for file in tmp_path.iterdir()] == ["thesis.txt"]
