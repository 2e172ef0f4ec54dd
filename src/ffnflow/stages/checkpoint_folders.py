"""Chooses the folder that a training lives in, so that no rerun loses one by accident.

The folder is named by a hash of everything that decides the weights. The same hash resumes; a
new one starts beside the old; and nothing here deletes.
"""

import hashlib
import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ffnflow import layout
from ffnflow.artifacts.checkpoints import Checkpoints
from ffnflow.artifacts.documents import read_json, write_json
from ffnflow.runtime.lock import Lock
from ffnflow.settings.base import canonical_json

log = logging.getLogger(__name__)

_START, _KIND = "start.json", "training start"


def lock_training(folder: Path) -> Lock:
    return Lock(folder / "trainer.lock", f"A trainer is already at work in {folder}")


def choose_folder(parent: Path, identity: Mapping[str, Any], steps: int) -> tuple[Path, int]:
    """The folder, and the `steps` that its training was first started with."""
    folder = parent / hashlib.sha256(canonical_json(identity).encode()).hexdigest()[:12]
    if (folder / _START).exists():
        planned = read_json(folder / _START, _KIND)["steps"]
        most = max([planned, *Checkpoints(folder).steps()])
        if steps >= most:
            return folder, planned
        _set_aside(folder, f"steps was lowered from {most} to {steps}")
    elif others := _in_use(parent):
        _explain_new_start(max(others, key=lambda other: other.stat().st_mtime), identity)
    write_json(folder / _START, _KIND, {"steps": steps, "identity": identity})
    return folder, steps


def restart(run: str) -> None:
    """Make the run's next training start from nothing."""
    files = layout.RunFiles(run)
    with lock_training(files.folder):
        for folder in _in_use(files.checkpoints):
            _set_aside(folder, "a restart was asked for")
        files.training.unlink(missing_ok=True)


def _in_use(parent: Path) -> list[Path]:
    return [start.parent for start in parent.glob(f"*/{_START}") if not start.parent.suffix]


def _set_aside(folder: Path, reason: str) -> None:
    names = (folder.with_suffix(f".old{n}") for n in itertools.count(1))
    aside = folder.rename(next(name for name in names if not name.exists()))
    log.warning(f"Training starts anew, because {reason}. The old checkpoints are in {aside}.")


def _explain_new_start(other: Path, identity: Mapping[str, Any]) -> None:
    old = dict(_flatten(read_json(other / _START, _KIND)["identity"]))
    new = dict(_flatten(identity))
    changes = [
        key
        if key.endswith("content")
        else f"{key} ({old.get(key, 'default')} → {new.get(key, 'default')})"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]
    log.warning(
        f"Training starts anew, because of a change in: {', '.join(changes)}. The old "
        f"checkpoints stay in {other}, and undoing the change returns to them."
    )


def _flatten(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
