"""A network's variables as named NumPy arrays."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ffnflow.artifacts.documents import Arrays
from ffnflow.errors import UserError


def values(variables: Iterable[Any]) -> Arrays:
    return {variable.path: np.array(variable.numpy()) for variable in variables}


def assign(variables: Iterable[Any], arrays: Arrays, source: object) -> None:
    """Set every variable. `source` names where the arrays came from, for the message."""
    by_name = {variable.path: variable for variable in variables}
    for name in sorted(by_name.keys() | arrays.keys()):
        needed = tuple(by_name[name].shape) if name in by_name else "absent"
        found = arrays[name].shape if name in arrays else "absent"
        if needed != found:
            raise UserError(
                f"{source} belongs to another network: {name} is {found} there, and {needed} in "
                "this one. Use the `model` settings that it was trained with."
            )
    for name, variable in by_name.items():
        variable.assign(arrays[name])
