"""Reads a config or a site's settings."""

import json
import math
import re
from pathlib import Path
from typing import Any, NoReturn

import yaml

from ffnflow.errors import UserError
from ffnflow.settings import limits


class _Loader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > limits.NESTING:
            raise yaml.YAMLError(f"it nests more than {limits.NESTING} levels deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        # An alias is a node that is already counted. One that is not yet holds itself.
        if isinstance(node, yaml.CollectionNode) and not hasattr(node, "size"):
            _measure(node)
        return node


def _measure(node: Any) -> None:
    is_mapping = isinstance(node, yaml.MappingNode)
    children = [value for _, value in node.value] if is_mapping else node.value
    sizes = (1 if isinstance(one, yaml.ScalarNode) else one.size for one in children)
    holds_itself = node.end_mark is None
    node.size = math.inf if holds_itself else 1 + sum(sizes)
    if node.size > limits.VALUES:
        raise yaml.YAMLError(f"with its aliases it holds more than {limits.VALUES:,} values")
    seen = set()
    keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)] if is_mapping else []
    for key in keys:
        if key.value in seen and key.value != "<<":  # PyYAML would let the last one win
            raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
        seen.add(key.value)


def _ambiguous(loader: Any, node: Any) -> NoReturn:
    raise yaml.YAMLError(
        f"line {node.start_mark.line + 1} has {node.value}, which YAML would not keep as it is "
        f'written. Put it in quotes: "{node.value}"'
    )


def _integer(loader: Any, node: Any) -> int | str:
    """Read an integer, but neither a time such as 4:00:00 in base 60, nor 010 in base 8."""
    if re.fullmatch(r"0\d+|\d{4,}_[\d_]*", node.value):
        _ambiguous(loader, node)
    return node.value if ":" in node.value else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _ambiguous)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        limits.check_file_size(path)
        with path.open("rb") as file:
            data = json.load(file) if path.suffix == ".json" else yaml.load(file, _Loader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as YAML: {error}") from None
    if not isinstance(data, dict):
        raise UserError(f"{path} should hold `key: value` lines, but holds {data!r:.60}.")
    return data
