"""The one log. Stages and commands print it on rank 0."""

import logging

log = logging.getLogger("ffnflow")


def warn(text: str) -> None:
    log.warning(f"Warning: {text}")
