"""Which numbered parts of some work are done. Any number of processes may add to it at once."""

import uuid
from pathlib import Path

import numpy as np

from ffnflow import layout


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Appends from several hosts to one file get lost on NFS.
        self._process = uuid.uuid4().hex

    def waiting(self, count: int) -> np.ndarray:
        done = np.zeros(count, bool)
        for file in self._folder.glob(layout.JOURNALS):
            whole = file.stat().st_size // 8  # a kill may have torn the last entry
            done[np.fromfile(file, "<i8", whole)] = True
        return np.flatnonzero(~done)

    def note(self, index: int, job: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / layout.JOURNALS.replace("*", f"{job}-{self._process}")).open(
            "ab"
        ) as file:
            file.write(index.to_bytes(8, "little"))
