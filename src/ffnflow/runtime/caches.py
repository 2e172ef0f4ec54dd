"""Somewhere for the libraries' caches when the home cannot be written to, as in a container."""

import os
import stat
import tempfile
from pathlib import Path

_PREFIX = "ffnflow-cache-"


def redirect_unwritable() -> None:
    """Call this before the libraries are imported. The processes that we start inherit it."""
    settings = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    usual_places = {
        "XDG_CACHE_HOME": "~/.cache",  # Snakemake's, and Numba's unless the install is writable
        "MPLCONFIGDIR": f"{settings}/matplotlib",
        "KERAS_HOME": "~/.keras",
    }
    private = None
    for variable, usual in usual_places.items():
        place = Path(os.path.expanduser(os.environ.get(variable) or usual))
        # A job inherits our choice, but on its node that folder may be absent, or someone else's.
        is_inherited = place.parent.name.startswith(_PREFIX)
        if is_inherited or not _can_write(place):
            private = private or _private_folder()
            (folder := private / variable.lower()).mkdir(exist_ok=True)
            os.environ[variable] = str(folder)


def _can_write(folder: Path) -> bool:
    """It need not exist yet."""
    if folder.parts[:1] == ("~",):  # the user has no home
        return False
    nearest = next(filter(os.path.exists, [folder, *folder.absolute().parents]))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _private_folder() -> Path:
    """Numba loads pickles from its cache, so nobody else may be able to put anything there.

    The same folder serves again where it can, because compiling takes a while.
    """
    folder = Path(tempfile.gettempdir(), f"{_PREFIX}{os.getuid()}")
    try:
        folder.mkdir(mode=0o700)
    except FileExistsError:
        found = folder.lstat()
        is_ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()
        if not is_ours or found.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            return Path(tempfile.mkdtemp(prefix=_PREFIX))
    return folder
