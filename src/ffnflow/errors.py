"""The failures that end with a message instead of a traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something that the user has to change. Running the same job again cannot help."""


class InterruptedRun(Exception):
    """The job saved its work and stopped on request. Running it again continues."""

    def __init__(self, message: str, progressed: bool) -> None:
        super().__init__(message)
        self.progressed = progressed


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the likely one, and all that are known."""
    known = sorted(choices)
    close = difflib.get_close_matches(word.lower(), known, n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}Known: {', '.join(known) or 'none'}."


def raise_if_passing(error: Exception) -> None:
    """A file server's hiccup is not the user's mistake, and the job deserves another try."""
    if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT):
        raise error


@contextmanager
def noting(problems: list[str]) -> Iterator[None]:
    """Go on after a user's mistake, so that all can be listed at once."""
    try:
        yield
    except UserError as error:
        if str(error) not in problems:
            problems.append(str(error))
