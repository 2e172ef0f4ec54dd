"""A user's own network, for any task. Only the config may name one, never a data file."""

import pkgutil
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from ffnflow.errors import UserError


def call_network(
    path: str,
    inputs: Sequence[Any],
    arguments: Mapping[str, Any],
    output_shape: tuple[int, ...],
    size_key: str,
) -> Any:
    """Apply the function at `path` to Keras tensors. `output_shape` leaves out the batch."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        output = pkgutil.resolve_name(path)(*inputs, **arguments)
    except Exception as error:  # the user's code, so no other try can cure it
        raise UserError(f"model.network {path}: {type(error).__name__}: {error}") from None
    shape = tuple(output.shape[1:]) if isinstance(output, keras.KerasTensor) else output
    if shape != output_shape:
        raise UserError(
            f"model.network {path} returned {shape!r}; it should return a Keras tensor of the "
            f"shape {output_shape}. A smaller output needs model.{size_key}."
        )
    names = Counter(weight.path for weight in keras.Model(list(inputs), output).weights)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise UserError(f"model.network {path} has two weights named {repeated[0]}. Rename one.")
    return output
