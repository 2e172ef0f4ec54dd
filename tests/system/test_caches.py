"""Without a home that can be written to, as in a container."""

import os
import stat
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from support import run

from ffnflow.runtime.caches import redirect_unwritable

VARIABLES = ("XDG_CACHE_HOME", "MPLCONFIGDIR", "KERAS_HOME")


@pytest.fixture
def homeless(tmp_path, monkeypatch):
    """Returns the usual fallback. Not even root can write below a file."""
    (tmp_path / "file").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with mock.patch.dict(os.environ, HOME=str(tmp_path / "file/home"), TMPDIR=str(tmp_path)):
        for variable in (*VARIABLES, "XDG_CONFIG_HOME", "NUMBA_CACHE_DIR"):
            os.environ.pop(variable, None)
        yield tmp_path / f"ffnflow-cache-{os.getuid()}"


def test_numba_caches_a_function_of_an_unwritable_install(homeless, tmp_path):
    (tmp_path / "__pycache__").touch()
    (tmp_path / "installed.py").write_text(
        "import ffnflow, numba\nprint(numba.njit(cache=True)(lambda: 6 * 7)())"
    )
    assert run(sys.executable, tmp_path / "installed.py") == "42\n"
    assert list(homeless.rglob("*.nbi")) and stat.S_IMODE(homeless.stat().st_mode) == 0o700


@pytest.mark.parametrize("fault", ["open to others", "a link"])
def test_a_folder_that_is_not_private_is_not_used_even_if_inherited(homeless, tmp_path, fault):
    if fault == "a link":
        homeless.symlink_to(tempfile.mkdtemp())
    else:
        homeless.mkdir()
        homeless.chmod(0o777)
    os.environ["XDG_CACHE_HOME"] = str(homeless / "xdg_cache_home")
    redirect_unwritable()
    [private] = {Path(os.environ[variable]).parent for variable in VARIABLES}
    assert private != homeless and stat.S_IMODE(private.lstat().st_mode) == 0o700


def test_a_writable_home_is_left_alone(homeless, tmp_path):
    os.environ["HOME"] = str(tmp_path)
    redirect_unwritable()
    assert not os.environ.keys() & set(VARIABLES) and not homeless.exists()
