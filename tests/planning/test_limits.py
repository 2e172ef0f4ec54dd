"""Input past a limit is refused at once, with the limit."""

import h5py
import pytest
from saved_models import edge_finder
from support import in_process

from ffnflow.errors import UserError


def declared(folder, shape):
    with h5py.File(folder / "huge.h5", "w") as file:
        file.create_dataset("raw", shape, "u1", chunks=(64, 64, 64))[0, 0, 0] = 1
    return folder / "huge.h5"


def test_a_volume_of_too_many_voxels(project):
    row = {"name": "huge", "role": "predict", "image": str(declared(project.folder, (10**6,) * 3))}
    project.config["volumes"].append(row)
    with pytest.raises(UserError, match=r"declares 1e\+18 voxels, and a volume may have 1e\+16"):
        in_process("check", project.folder / project.write())


def test_a_rank_of_too_much_memory(project):
    row = {"name": "huge", "role": "predict", "image": str(declared(project.folder, (10**5,) * 3))}
    project.config["volumes"].append(row)
    with pytest.raises(UserError, match=r"stitch_blocks tiny/huge: .* 50 TB .* limit is 8"):
        in_process("check", project.folder / project.set(segmentation__runs="tiny").write())


def test_a_table_of_too_many_volumes(project):
    rows = (f"v{number},train,em.h5:raw,em.h5:labels" for number in range(100_000))
    (table := project.folder / "volumes.csv").write_text(
        "\n".join(["name,role,image,labels", *rows])
    )
    with pytest.raises(UserError, match="found 100,000 volumes; list at most 5,000"):
        in_process("check", project.folder / project.set(volumes=str(table)).write())


def test_too_many_blocks(tmp_path):
    image, model = declared(tmp_path, (10**5,) * 3), edge_finder(tmp_path / "model")
    with pytest.raises(UserError, match="there may be 1,000,000,000"):
        in_process("segment", model, image, tmp_path / "out.zarr", block=10)
