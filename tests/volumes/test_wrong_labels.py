"""Labels that cannot be right are refused with their cure, and right ones never."""

import re
import shutil

import h5py
import numpy as np
import pytest
from support import in_process, write_volume

from ffnflow.errors import UserError
from ffnflow.sampling.classes import warn_of_absent_classes
from ffnflow.sampling.phantom import branching_neurites
from ffnflow.settings.volumes import VolumeSource
from ffnflow.volumes.alignment import find_better_fit
from ffnflow.volumes.labelled import LabelledVolume


def check(project):
    in_process("check", project.folder / project.write())


def measure(project):
    """The job of the workflow that every training waits for."""
    project.do("stage_volume", "measure_volume")


@pytest.fixture(params=[check, measure])
def verify(request):
    return request.param


@pytest.fixture
def arrays(neurites):
    with h5py.File(neurites) as file:
        return file["raw"][:], file["labels"][:]


def with_labels(project, labels, volume=0):
    path = write_volume(project.folder / "wrong.h5", labels=labels)
    return project.set(**{f"volumes__{volume}__labels": str(path)})


def cure_for(folder, raw, labels):
    path = write_volume(folder / "v.h5", raw=raw, labels=labels)
    volume = LabelledVolume(VolumeSource(name="v", image=f"{path}:raw", labels=f"{path}:labels"))
    better = find_better_fit(volume, volume.image_volume)
    return better and str(better.move)


@pytest.mark.parametrize("axes", ["z", "y", "zx"])
def test_flipped_labels_are_refused_with_the_option_that_mends_them(project, arrays, verify, axes):
    with_labels(project, np.flip(arrays[1], tuple(map("zyx".index, axes))))
    with pytest.raises(UserError, match=rf"reversed along {axes[0]}.*\[flip={axes}\]") as refusal:
        verify(project)
    verify(project.set(volumes__0__labels=re.search('labels: "(.*?)"', str(refusal.value))[1]))


def test_a_flip_is_found_beyond_the_box_that_was_staged(project, neurites, arrays):
    project.set(volumes__0__image=f"{neurites}:raw[bad=0]", volumes__0__box=":26,:,:")
    with pytest.raises(UserError, match=r"wrong\.h5\[flip=z\]"):
        measure(with_labels(project, arrays[1][::-1]))


def test_a_user_may_vouch_for_the_labels(project, arrays, verify):
    with pytest.raises(UserError, match=r"add \[shift=0\]"):
        verify(with_labels(project, arrays[1][::-1]))
    project.config["volumes"][0]["labels"] += "[shift=0]"
    verify(project)


@pytest.mark.parametrize(
    ("name", "box"),
    [("ac4/ac4.h5", np.s_[20:60, :256, :256]), ("vnc/stack1.h5", np.s_[:, :256, :256])],
)
def test_real_sections_one_off_are_found(tmp_path, data, name, box):
    with h5py.File(data / name) as file:
        raw, labels = file["raw"][box], file["labels"][box]
    assert cure_for(tmp_path, raw, labels) is None
    assert cure_for(tmp_path, 255 - raw[1:], labels[:-1]) == "[shift=-1]"


def test_right_labels_pass_in_any_contrast_however_sparse(tmp_path, data, tissue):
    with h5py.File(data / "fib25/training_sample2.h5") as file:
        raw, labels = file["raw"][:30, :100, :128], file["labels"][:30, :100, :128]
    assert cure_for(tmp_path, 255 - raw, labels * (labels % 5 == 0)) is None
    assert cure_for(tmp_path, *branching_neurites((4, 100, 128), np.random.default_rng(0))) is None
    with h5py.File(tissue) as file:
        assert cure_for(tmp_path, file["raw"][:], file["classes"][:]) is None
        assert cure_for(tmp_path, file["raw"][:], file["classes"][:][::-1]) == "[flip=z]"


@pytest.mark.parametrize("volume", [0, 1])
@pytest.mark.parametrize("value", [0, 2**64 - 1])
def test_no_labelled_voxel(project, arrays, verify, volume, value):
    with pytest.raises(UserError, match=r"wrong\.h5 has no labelled voxel"):
        verify(with_labels(project, np.full(arrays[1].shape, value, "u8"), volume))


def test_a_mask_run_may_have_a_volume_of_background_among_others(masks, arrays, verify):
    with pytest.raises(UserError, match="no labelled voxel"):
        verify(with_labels(masks, 0 * arrays[1]))
    a, b = masks.config["volumes"]
    verify(masks.set(volumes=[a, b, a | {"name": "c", "labels": b["labels"]}]))
    with pytest.raises(UserError, match="no class above 0"):
        warn_of_absent_classes([np.array([9, 0, 0])] * 2)


def test_a_mask_is_no_objects(project, arrays, verify):
    with pytest.raises(UserError, match=r"only label of .* is 255.*its own id"):
        verify(with_labels(project, 255 * (arrays[1] % 2)))
    dots = np.zeros(arrays[1].shape, "u1")
    dots[:, ::4, ::4] = 1
    with pytest.raises(UserError, match=r"only label of .* is 1, so it is a mask"):
        verify(with_labels(project, dots))


def test_one_neuron_can_be_learnt_but_cannot_judge_segmentations(project, arrays, verify):
    neuron = arrays[1] == np.bincount(arrays[1][30:].ravel())[1:].argmax() + 1
    verify(with_labels(project, neuron.astype("u1"), volume=1))
    with pytest.raises(UserError, match="one segment for everything"):
        verify(project.with_affinity_run())


def test_an_image_that_is_blank_under_all_labels(project, arrays, verify):
    raw, labels = arrays
    raw[:20], labels[20:] = 0, 0
    project.set(volumes__0__image=str(write_volume(project.folder / "gap.h5", raw=raw)))
    with pytest.raises(UserError, match=r"gap\.h5 is blank wherever"):
        verify(with_labels(project, labels))


def test_a_copy_of_the_training_image_is_no_validation(project, neurites, arrays, verify):
    copy = shutil.copy(neurites, project.folder / "copy.h5")
    project.config["volumes"][1] |= {"image": f"{copy}:raw", "labels": f"{copy}:labels"}
    verify(project)
    with pytest.raises(UserError, match=r"a copy of .* 25:30,0:36,0:40 with 'a'"):
        verify(project.set(volumes__1__box="25:,:,:"))
    write_volume(copy, raw=arrays[0][:, ::-1], labels=arrays[1][:, ::-1])
    verify(project)
