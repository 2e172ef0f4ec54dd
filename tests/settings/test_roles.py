"""What the dry run refuses from the volumes' headers."""

import h5py
import numpy as np
import pytest
from support import ROOT, Project, write_volume

from ffnflow.errors import UserError
from ffnflow.settings.yaml_files import read_yaml

SHARED = r"train volume 'a' \(0:30,0:36,0:40\) and the validation volume 'b' .* share voxels"


def test_training_needs_a_voxel_size(project, neurites):
    with h5py.File(neurites) as file:
        bare = write_volume(project.folder / "bare.h5", None, **{k: file[k][:] for k in file})
    files = {"image": f"{bare}:raw", "labels": f"{bare}:labels"}
    project.config["volumes"][1] |= files
    [warning] = project.plan().warnings
    assert "No voxel size is known for b" in warning
    project.config["volumes"][0] |= files
    with pytest.raises(UserError, match=r"No voxel size is known for a, .*`voxel_size: \[z"):
        project.plan()
    assert project.set(volumes__0__voxel_size=8, volumes__1__voxel_size=8).plan().warnings == []


@pytest.mark.parametrize("spelling", ["same", "dots", "symlink", "hardlink"])
def test_the_same_voxels_in_two_roles_are_refused(project, neurites, spelling):
    path = project.folder / "link.h5"
    if spelling == "symlink":
        path.symlink_to(neurites)
    elif spelling == "hardlink":
        path.hardlink_to(neurites)
    else:
        path = {
            "same": neurites,
            "dots": f"{neurites.parent}/../{neurites.parent.name}/./{neurites.name}",
        }[spelling]
    project.config["volumes"][1] |= {"image": f"{path}:/raw", "labels": f"{path}:labels"}
    assert project.plan().warnings == []
    with pytest.raises(UserError, match=SHARED):
        project.set(volumes__1__box="29:,:,:").plan()


def test_one_image_with_other_labels_and_one_flipped_array_are_the_same_voxels(project, neurites):
    other = write_volume(project.folder / "other.h5", labels=np.ones((56, 36, 40), "u1"))
    with pytest.raises(UserError, match=SHARED):
        project.set(volumes__1__labels=str(other), volumes__1__box="20:,:,:").plan()
    project.set(volumes__1__image=f"{neurites}:raw[flip=z]", volumes__1__box="30:,:,:")
    with pytest.raises(UserError, match=SHARED):
        project.plan()


def test_two_datasets_of_one_file_are_two_volumes(project):
    arrays = dict.fromkeys("abcd", np.ones((30, 36, 40), "u1"))
    path = write_volume(project.folder / "v.h5", **arrays)
    for row, (image, labels) in zip(project.config["volumes"], ("ab", "cd"), strict=True):
        row |= {"image": f"{path}:{image}", "labels": f"{path}:{labels}", "box": ":,:,:"}
    assert project.plan().problems == []


def test_what_an_earlier_run_learnt_is_no_test_for_a_later_one(project):
    a, b = project.config["volumes"]
    project.set(volumes=[a, b, a | {"name": "c", "role": "test"}])
    project.set_run(sampling__volumes=["a", "b"])
    later = {"init_from": "tiny", "steps": 0, "sampling": {"volumes": ["c"]}}
    with pytest.raises(UserError, match=r"train volume 'a' .* test volume 'c'"):
        project.set(runs__later=later).plan()


def test_smaller_labels_at_an_offset_of_0_must_be_meant(project):
    path = write_volume(project.folder / "short.h5", labels=np.ones((55, 36, 40), "u1"))
    with h5py.File(path, "a") as file:
        file["labels"].attrs["offset"] = 0, 0, 0
    with pytest.raises(UserError, match=r"55×36×40.*give `offset: 0`"):
        project.set(volumes__0__labels=str(path)).plan()
    assert project.set(volumes__0__offset=0).plan().warnings == []


def test_an_offset_between_voxels_is_named(project):
    path = write_volume(project.folder / "short.h5", labels=np.ones((50, 36, 40), "u1"))
    with h5py.File(path, "a") as file:
        file["labels"].attrs["offset"] = 23, 0, 0
    [warning] = project.set(volumes__0__labels=str(path)).plan().warnings
    assert "start [2.3, 0.0, 0.0] voxels" in warning and "[2, 0, 0]" in warning


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/**/*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_plan(tmp_path, data, path):
    project = Project(tmp_path, "")
    project.config = read_yaml(path)
    (tmp_path / "data").symlink_to(data)
    (tmp_path / "my_networks.py").symlink_to(ROOT / "config/examples/my_networks.py")
    assert project.plan().labels("evaluate_model")
