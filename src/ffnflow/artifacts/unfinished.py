"""The hidden folder in which a blockwise output grows. Only a whole output gets the real name."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from ffnflow import layout
from ffnflow.artifacts.groups import Format
from ffnflow.artifacts.journal import Journal

log = logging.getLogger(__name__)


class Unfinished:
    """`made_from` is a digest of all that decides the content. Work on other content lies in a
    folder of its own, so a mistyped option costs nothing that is done."""

    def __init__(self, output: Path, kind: Format, made_from: str) -> None:
        self.output, self.made_from, self._kind = output, made_from, kind
        self.folder = layout.unfinished(output.resolve()) / made_from[:16]

    @property
    def is_whole(self) -> bool:
        return self._kind.made_from(self.output) == self.made_from

    def warn_of_other_work(self) -> None:
        cause = "another model, setting or state of the input"
        if self._kind.made_from(self.output) not in (None, self.made_from):
            log.warning(f"Warning: {self.output} is for {cause}. This one will replace it.")
        for other in set(self.folder.parent.glob("*")) - {self.folder}:
            log.warning(f"Warning: {other} is unfinished work for {cause}. You may delete it.")

    @property
    def home(self) -> Path:
        """Where the output's arrays are now."""
        return self.output if self.is_whole else self.folder / "output"

    def journal(self, step: str) -> Journal:
        return Journal(self.folder / "journals" / step)

    def replace(self, path: Path, new: Path) -> None:
        old = self.folder / "replaced"
        shutil.rmtree(old, ignore_errors=True)
        if path.exists():
            path.rename(old)
        new.rename(path)

    def finish(self) -> None:
        """On one rank."""
        if not self.is_whole:
            self._kind.check_output(self.output)  # days may have passed
            self.replace(self.output.resolve(), self.home)
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):  # unless it holds other work
            self.folder.parent.rmdir()
