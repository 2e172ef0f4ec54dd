"""Two volumes are paired by their places, and ids are exact."""

import h5py
import numpy as np
import pytest

from ffnflow.errors import UserError
from ffnflow.evaluation.score import score
from ffnflow.settings.volumes import VolumeSource
from ffnflow.volumes.labelled import LabelledVolume

SIZE = np.array([40.0, 4.0, 5.0])
WORLD = np.arange(1, 1 + 12 * 14 * 16, dtype=np.uint32).reshape(12, 14, 16)


def placed(path, name, array, corner=None, size=SIZE):
    """`corner` is in voxels of SIZE."""
    with h5py.File(path, "a") as file:
        file.pop(name, None)
        attributes = file.create_dataset(name, data=array).attrs
        attributes["resolution"] = size
        if corner is not None:
            attributes["offset"] = np.multiply(corner, SIZE)
    return f"{path}:{name}"


def cut(path, name, start, stop, error=0.0):
    """A part of the world, which states its place and size a little wrongly."""
    array = WORLD[tuple(map(slice, start, stop))]
    return placed(path, name, array, np.add(start, error), SIZE * (1 + 3e-6))


@pytest.mark.parametrize("seed", range(20))
def test_every_array_of_a_volume_lands_on_the_same_voxels(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "v.h5"

    def part(name, least, most):
        """Leaves out between `least` and `most` voxels on each side."""
        start, short = rng.integers(least, most + 1, (2, 3))
        return cut(path, name, start, WORLD.shape - short, rng.choice([0, -0.5]))

    image, labels = part("image", 1, 2), part("labels", 3, 4)
    exclude = {"path": part("exclude", 0, 2), "ids": WORLD.ravel()[::3].tolist()}
    beside = {
        "weights": part("w", 0, 2),
        "foreground": part("f", 0, 2),
        "membrane": part("m", 0, 0),
    }
    volume = LabelledVolume(
        VolumeSource(name="v", image=image, labels=labels, exclude=exclude, **beside)
    )
    ids = volume.labels(box := volume.label_box)
    for array in (volume.image(box), volume.image(box, 1), volume.weights(box, ids > 0)):
        np.testing.assert_array_equal(array, ids)
    np.testing.assert_array_equal(volume.excluded(box), ids % 3 == 1)
    assert volume.foreground(box).all()


@pytest.mark.parametrize("errors", [(0, 0), (0, -0.5), (-0.5, 0), (0.3, 0), (0, 0.4)])
def test_score_pairs_equal_shapes_by_their_offsets(tmp_path, errors):
    path, world = tmp_path / "v.h5", np.random.default_rng(0).integers(1, 9, WORLD.shape)
    truth = placed(path, "truth", world[:9, :9, :9], np.full(3, errors[0]))
    moved = placed(path, "moved", world[1:10, 2:11, 3:12], np.add((1, 2, 3), errors[1]))
    assert [*score(truth, moved, "fill").values()] == pytest.approx([0, 0, 0, 1], abs=1e-9)


@pytest.mark.parametrize("error", [-0.5, 0.5])
def test_equal_shapes_half_a_voxel_apart_are_one_place(tmp_path, error):
    image = placed(tmp_path / "v.h5", "image", WORLD, (3, 3, 3))
    labels = placed(tmp_path / "v.h5", "labels", WORLD, np.full(3, 3 + error))
    assert LabelledVolume(VolumeSource(name="v", image=image, labels=labels)).offset == (0, 0, 0)


@pytest.mark.parametrize("key", ["labels", "weights", "foreground", "membrane", "exclude"])
@pytest.mark.parametrize(
    ("corner", "size", "message"),
    [
        ((2, 0, 0), SIZE, "stick out|does not cover"),
        ((0, 0, 0), 1.5 * SIZE, "measure 60×6×7.5|60×6×7.5 nm"),
    ],
)
def test_one_shape_at_another_place_or_scale_is_refused(tmp_path, key, corner, size, message):
    image = placed(tmp_path / "v.h5", "image", WORLD, (0, 0, 0))
    keys = {"labels": image, key: placed(tmp_path / "v.h5", "other", WORLD, corner, size)}
    with pytest.raises(UserError, match=message):
        LabelledVolume(VolumeSource(name="v", image=image, **keys))


def test_score_refuses_one_shape_far_away_or_at_another_scale(tmp_path):
    truth = placed(path := tmp_path / "v.h5", "truth", WORLD, (0, 0, 0))
    with pytest.raises(UserError, match="share no voxel"):
        score(truth, placed(path, "far", WORLD, (12, 0, 0)), "fill")
    with pytest.raises(UserError, match="Use one scale"):
        score(truth, placed(path, "coarse", WORLD, size=2 * SIZE), "fill")


def test_two_of_our_results_without_a_voxel_size_are_paired_by_their_boxes(tmp_path):
    world = np.random.default_rng(0).integers(1, 9, WORLD.shape)
    with h5py.File(path := tmp_path / "v.h5", "w") as file:
        for name, z in (("a", 1), ("b", 4)):
            place = {"image_shape": world.shape, "image_origin": (z, 0, 0)}
            file.create_dataset(name, data=world[z : z + 6]).attrs.update(place)
    found = score(f"{path}:a", f"{path}:b", "fill")
    assert [*found.values()] == pytest.approx([0, 0, 0, 1], abs=1e-9)


def test_a_coarse_exclude_is_placed_by_its_offset(tmp_path):
    coarse = np.random.default_rng(0).integers(2, size=(12, 7, 4))
    image = cut(path := tmp_path / "v.h5", "image", (1, 3, 5), (9, 13, 15))
    exclude = placed(path, "exclude", coarse, (0, 0, 0), SIZE * (1, 2, 4))
    volume = LabelledVolume(VolumeSource(name="v", image=image, exclude=exclude))
    expected = np.kron(coarse, np.ones((1, 2, 4)))[1:9, 3:13, 5:15]
    np.testing.assert_array_equal(volume.excluded(volume.label_box), expected)


def test_staging_copies_all_of_an_array_that_lies_elsewhere(project):
    image = placed(path := project.folder / "v.h5", "image", WORLD, (0, 0, 0))
    exclude = placed(path, "exclude", WORLD, (2, 0, 0)) + "[bad=11]"
    row = {"name": "c", "role": "predict", "image": image, "exclude": exclude, "box": "4:9,:,:"}
    project.config["volumes"].append(row)
    project.do("stage_volume")
    staged = f"{project.folder}/results/staged/c.zarr:exclude"
    volume = LabelledVolume(VolumeSource(name="c", image=image, exclude=staged, box=row["box"]))
    assert volume.excluded(volume.label_box).all()
