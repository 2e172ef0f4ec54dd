"""A random placed volume comes back from every format and form."""

import numpy as np
import pytest
from placed_forms import FORMS, Placed

from ffnflow.geometry import Box, vec3
from ffnflow.volumes.volume import open_volume


def random_volume(rng, types):
    shape = rng.permutation([rng.integers(7, 9), rng.integers(9, 11), rng.integers(11, 14)])
    dtype = np.dtype(rng.choice(types))
    if dtype.kind == "f":
        voxels = rng.normal(size=shape).astype(dtype)
    else:
        voxels = rng.integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    size = rng.choice([3.24, 4.6, 6, 7, 12, 30, 45], size=3, replace=False)
    return Placed(voxels, size, rng.choice(np.arange(-500, 500), size=3, replace=False))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", FORMS)
def test_voxels_size_and_place_come_back(tmp_path, name, seed):
    form, rng = FORMS[name], np.random.default_rng([seed, *name.encode()])
    written = random_volume(rng, form.types)
    volume = open_volume(str(form.write(tmp_path / "v", written) or tmp_path / "v"))

    part = Box(vec3(rng.integers(1, 4, size=3)), vec3(rng.integers(5, 7, size=3)))
    assert volume.read(volume.box).tolist() == written.voxels.tolist()
    assert volume.read(part).tolist() == written.voxels[part.slices].tolist()
    assert volume.voxel_size == (None if form.states == "nothing" else tuple(written.size))
    corner = pytest.approx(tuple(written.corner), abs=1e-6)
    assert volume.offset_nm == (corner if form.states == "size and place" else None)
