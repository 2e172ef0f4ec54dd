"""Tiled prediction: no seams, on any number of ranks, and after any interruption."""

import os
import signal
import subprocess

import h5py
import keras
import numpy as np
import pytest
import zarr
from scipy import ndimage
from scipy.special import softmax
from support import BIN, StopAfter, ffnflow, in_process, wait_for, write_volume

from ffnflow import layout
from ffnflow.artifacts.models import read_card, read_weights, save_model
from ffnflow.errors import InterruptedRun, UserError
from ffnflow.geometry import Box, Tiles, Window, round_up
from ffnflow.inference.tiling import predict_tile
from ffnflow.models import weights
from ffnflow.models.dense import build_networks
from ffnflow.models.unet import UNetBuilder
from ffnflow.settings.cards import Normalisation
from ffnflow.settings.mask import MaskRun
from ffnflow.tasks.lookup import task_of
from ffnflow.volumes.volume import read_mirrored

IMAGE = np.random.default_rng(0).integers(256, size=(7, 29, 38), dtype=np.uint8)
SMALL = {"num_classes": 3, "encoder": [[3], [4], [4]]}
FLAT = {**SMALL, "network": "unet_2d", "fov": [1, 8, 8]}


@pytest.mark.parametrize("seed", range(12))
def test_tiles_equal_a_filter_over_the_whole_volume(seed):
    rng = np.random.default_rng(seed)
    shape, output, radius, start = (
        tuple(rng.integers(low, high, 3).tolist())
        for low, high in ((2, 14), (1, 5), (0, 4), (0, 9))
    )
    volume, bounds = rng.normal(size=shape), Box.of_shape(shape).shift(start)
    size = [2 * r + 1 for r in radius]
    window = Window(Box.of_shape(output).grow(radius).shape, output)

    def blur(batch):
        return np.stack([ndimage.uniform_filter(one, size)[window.middle] for one in batch])

    def read(box):
        return read_mirrored(lambda inside: volume[inside.slices_in(bounds)], bounds, box)

    tiles, result = Tiles(bounds, tuple(rng.integers(1, 9, 3).tolist())), np.full(shape, np.nan)
    for tile in (tiles[i] for i in range(len(tiles))):
        result[tile.slices_in(bounds)] = predict_tile(blur, window, read, tile)
    np.testing.assert_allclose(result, ndimage.uniform_filter(volume, size, mode="reflect"))


def random_model(folder, model, seed=0):
    run, rng = MaskRun(task="mask", model=model).resolved(), np.random.default_rng(seed)
    network, _ = build_networks(run.model, run.model.training_window)
    arrays = {
        name: rng.normal(0, 0.5, a.shape).astype("f4") if name == "head/kernel" else a
        for name, a in weights.values(network.weights).items()
    }
    scale = Normalisation(mean=120, stddev=70, per_volume=False)
    save_model(
        folder / "model", task_of(run).card(voxel_size=(40, 4, 4), normalisation=scale), arrays
    )
    if not (folder / "em.h5").exists():
        write_volume(folder / "em.h5", (40, 4, 4), raw=IMAGE)
    return folder


def call(folder, output="out.zarr", **options):
    options = {"probabilities": True, "tile": (2, 8, 12), **options}
    in_process("predict", folder / "model", f"{folder}/em.h5:raw", folder / output, **options)
    return zarr.open_group(folder / output, mode="r") if output.endswith("zarr") else None


def in_one_pass(folder):
    """The network on the whole mirrored image, with two strides more context than a tile gets."""
    model = read_card(folder / "model").model
    window, stride = model.window(), np.array(model.layout.stride)
    border = np.subtract(window.input, window.output) + 4 * stride * (stride > 1)
    spare = np.subtract(round_up(IMAGE.shape, model.layout.stride), IMAGE.shape)
    padding = list(zip(border // 2, border - border // 2 + spare, strict=True))
    image = np.pad((IMAGE - 120.0) / 70, padding, "symmetric")[None, ..., None]
    if model.layout.averages_z:  # each section, with its neighbours, is an example
        image = np.concatenate([image[:, z : z + window.input[0]] for z in range(len(IMAGE))])
    network = keras.Model(x := keras.Input(image.shape[1:]), UNetBuilder(model.layout, 3)(x))
    weights.assign(network.weights, read_weights(folder / "model"), folder)
    output = np.concatenate(network(image).numpy())
    first = (np.subtract(output.shape[:3], IMAGE.shape) - spare) // 2
    return softmax(output[Box.of_shape(IMAGE.shape).shift(tuple(first)).slices], -1)


@pytest.mark.parametrize(
    "model",
    [
        FLAT,
        {**FLAT, "fov": [3, 8, 8], "padding": "same", "norm": "batch"},
        {**SMALL, "network": "unet", "encoder": [[3, 3], [4]], "fov": 8},
        {**SMALL, "network": "unet_with_bn_noniso", "padding": "valid", "fov": [5, 26, 30]},
        {**SMALL, "network": "unet_dtu_2_pad_concat", "fov": [3, 17, 11]},
    ],
    ids=["flat", "averaged", "cubic", "valid", "pad_concat"],
)
def test_tiled_prediction_equals_one_pass_over_the_whole_volume(tmp_path, model):
    whole, tiled = in_one_pass(random_model(tmp_path, model)), call(tmp_path)
    np.testing.assert_allclose(tiled["probabilities"][:], whole, atol=1e-5)
    assert (tiled["classes"][:] == tiled["probabilities"][:].argmax(-1)).all()
    assert whole.std((0, 1, 2)).min() > 0.005


@pytest.fixture
def flat(tmp_path):
    return random_model(tmp_path, FLAT)


def test_too_little_context_leaves_seams(flat):
    assert abs(call(flat, context=(0, 2, 2))["probabilities"][:] - in_one_pass(flat)).max() > 1e-2


@pytest.mark.slow
def test_two_ranks_go_on_from_a_killed_job_and_equal_one_pass(flat):
    command = ["predict", "model", "em.h5", "out.zarr", "--tile=1,4,4", "--probabilities"]
    unfinished, journals = layout.unfinished(flat / "out.zarr"), "*/.work/network/done-*"
    with subprocess.Popen([BIN / "ffnflow", *command], cwd=flat) as job:
        wait_for(lambda: any(f.stat().st_size for f in unfinished.glob(journals)), "a tile", job)
        os.kill(job.pid, signal.SIGKILL)
    assert not (flat / "out.zarr").exists()
    [journal] = unfinished.glob(journals)
    left = 7 * 8 * 10 - journal.stat().st_size // 16
    journal.write_bytes(journal.read_bytes() + b"\1\0\0")  # a torn entry
    assert f"{left} of 560 tiles" in ffnflow(*command, cwd=flat, ranks=2)
    found = zarr.open_group(flat / "out.zarr", mode="r")["probabilities"][:]
    np.testing.assert_allclose(found, in_one_pass(flat), atol=1e-5)
    assert sorted(path.name for path in flat.iterdir()) == ["em.h5", "model", "out.zarr"]


def test_the_tiles_of_another_model_are_not_kept(flat):
    with pytest.raises(InterruptedRun, match="79 tiles to go") as stopped:
        call(flat, stop=StopAfter(33), tile=(1, 8, 12))
    assert stopped.value.progressed
    random_model(flat, FLAT, seed=1)
    found = call(flat, tile=(1, 8, 12))["probabilities"][:]
    np.testing.assert_allclose(found, in_one_pass(flat), atol=1e-5)


def test_a_run_with_a_mistyped_setting_costs_no_tile(flat):
    for stop, tile, left in ((33, (1, 8, 12), 79), (1, (1, 8, 8), 139), (0, (1, 8, 12), 79)):
        with pytest.raises(InterruptedRun, match=f" {left} tiles to go"):
            call(flat, stop=StopAfter(stop), tile=tile)


def test_a_finished_prediction_is_made_again_only_if_something_has_changed(flat):
    call(flat)
    call(flat, stop=StopAfter(0))
    with pytest.raises(InterruptedRun):
        call(flat, stop=StopAfter(0), mean=100, overwrite=True)


def test_blank_tiles_are_skipped_on_request(flat):
    image = IMAGE.copy()
    image[:2, :8, :12] = 250
    write_volume(flat / "em.h5", (40, 4, 4), raw=image)
    full, skipped = call(flat, "full.zarr"), call(flat, blank_variance=0)
    expected = full["probabilities"][:]
    assert expected[:2, :8, :12, 0].max() < 1
    expected[:2, :8, :12] = 1, 0, 0
    assert (skipped["probabilities"][:] == expected).all()
    assert not skipped["classes"][:2, :8, :12].any()


def test_a_box_is_written_with_its_voxel_size_and_offset(flat):
    group = call(flat, box="2:5,3:,4:30", probabilities=False)
    call(flat, "out.h5", box="2:5,3:,4:30", probabilities=False)
    with h5py.File(flat / "out.h5") as file:
        assert (file["classes"][:] == group["classes"][:]).all()
        for output in (file, group):
            classes = output["classes"]
            assert (list(output), classes.shape, classes.dtype) == (["classes"], (3, 26, 26), "u1")
            assert list(classes.attrs["resolution"]) == [40, 4, 4]
            assert list(classes.attrs["offset"]) == [80, 12, 16]


@pytest.mark.parametrize(
    ("output", "message"),
    [("em.h5", "holds the input"), ("model", "holds the input"), ("a.h5:b", "like out")],
)
def test_no_input_is_overwritten(flat, output, message):
    with pytest.raises(UserError, match=message):
        call(flat, output)
    assert call(flat)["classes"].shape == IMAGE.shape
