"""Chooses the folder that a training lives in, so that no rerun loses one by accident.

Each folder notes the provenance of its weights. The same one resumes, another starts beside the
old, and nothing here deletes.
"""

from pathlib import Path

from ffnflow import layout
from ffnflow.artifacts import version_1
from ffnflow.artifacts.atomic import free_name
from ffnflow.artifacts.checkpoints import Checkpoints
from ffnflow.artifacts.documents import read_json, write_json
from ffnflow.artifacts.provenance import Provenance
from ffnflow.log import warn
from ffnflow.runtime.lock import Lock

_START, _KIND = "start.json", "training start"


def lock_training(folder: Path) -> Lock:
    return Lock(folder / "trainer.lock", f"A trainer is already at work in {folder}")


def choose_folder(parent: Path, provenance: Provenance, steps: int) -> tuple[Path, int]:
    """The folder, and the `steps` that its training was first started with."""
    changes = {
        folder: provenance.changes_since(_provenance_of(folder, provenance))
        for folder in sorted(_in_use(parent), key=lambda one: one.stat().st_mtime, reverse=True)
    }
    folder = next((one for one in changes if not changes[one]), parent / provenance.digest[:12])
    if folder in changes:
        planned = read_json(folder / _START, _KIND)["steps"]
        most = max([planned, *Checkpoints(folder).steps()])
        if steps >= most:
            steps = planned
        else:
            _set_aside(folder, f"steps was lowered from {most} to {steps}")
    elif newest := next(iter(changes), None):
        warn(
            f"Training starts anew, because of a change in: {', '.join(changes[newest])}. The old "
            f"checkpoints stay in {newest}, and undoing the change returns to them."
        )
    write_json(folder / _START, _KIND, {"steps": steps, "provenance": provenance.to_json()})
    return folder, steps


def _provenance_of(folder: Path, wanted: Provenance) -> Provenance:
    start = read_json(folder / _START, _KIND)
    if "identity" in start:
        return version_1.training_provenance(start["identity"], wanted)
    return Provenance(**start["provenance"])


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
    aside = folder.rename(free_name(folder))
    warn(f"Training starts anew, because {reason}. The old checkpoints are in {aside}.")
