"""The options that put labels back on their image."""

import h5py
import numpy as np
import pytest
from support import write_volume

from ffnflow.artifacts.receipts import Receipt
from ffnflow.errors import UserError
from ffnflow.geometry import Box
from ffnflow.volumes.volume import open_volume

IDS = np.arange(5 * 6 * 7, dtype=np.uint64).reshape(5, 6, 7) + np.uint64(2**60)
UNKNOWN = np.full((2, 6, 7), 2**64 - 1, np.uint64)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("[flip=z]", IDS[::-1]),
        ("[flip = xy]", IDS[:, ::-1, ::-1]),
        ("[flip=zx][flip=z]", IDS[..., ::-1]),
        ("[shift=2]", np.concatenate([UNKNOWN, IDS[:-2]])),
        ("[shift=-2]", np.concatenate([IDS[2:], UNKNOWN])),
        ("[shift=+2][flip=z]", np.concatenate([UNKNOWN, IDS[::-1][:-2]])),
    ],
)
def test_every_box_reads_as_that_of_the_moved_array(tmp_path, options, expected):
    volume = open_volume(f"{write_volume(tmp_path / 'v.h5', v=IDS)}{options}")
    for box in (volume.box, *volume.box.blocks((2, 4, 3))):
        np.testing.assert_array_equal(volume.read(box), expected[box.slices], strict=True)


def test_shifted_floats_must_be_ids_and_some_must_remain(tmp_path):
    path = write_volume(
        tmp_path / "v.h5", whole=np.full((3, 1, 1), 7.0), half=np.ones((3, 1, 1)) / 2
    )
    whole, half = (open_volume(f"{path}:{name}[shift=1]") for name in ("whole", "half"))
    assert whole.read(whole.box).ravel().tolist() == [2**64 - 1, 7, 7]
    with pytest.raises(UserError, match="must be integers"):
        half.read(half.box)
    with pytest.raises(UserError, match="from -2 to 2"):
        open_volume(f"{path}:whole[shift=3]")


def test_bounding_boxes_move_with_their_labels(tmp_path):
    with h5py.File(path := write_volume(tmp_path / "v.h5", v=IDS), "a") as file:
        file["v"].attrs["bounding_boxes"] = [[(1, 0, 0), (2, 6, 3)]]
    assert open_volume(f"{path}[flip=zx][shift=-1]").bounding_boxes() == [Box((1, 0, 4), (4, 6, 6))]


def test_a_changed_option_reruns_what_reads_the_labels(project, neurites, monkeypatch):
    def objections(options):
        plan = project.set(volumes__0__labels=f"{neurites}:labels{options}").plan()
        return Receipt(plan.job("measure_volume", "a").job).objections()

    monkeypatch.chdir(project.folder)
    project.set(volumes__0__labels=f"{neurites}:labels[shift=1]").do("measure_volume")
    assert not objections("[shift=1]")
    assert objections("[shift=-1]") and objections("[shift=1][flip=x]")
