"""The base class of all settings, their shared field types, and readable validation errors."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from ffnflow.errors import UserError, suggest
from ffnflow.geometry import Vec3


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if data is None:  # a YAML section with nothing under it
            return {}
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return data

    def changed(self, exclude: Any = None) -> dict[str, Any]:
        """The values that differ from their defaults.

        Reruns and checkpoint folders depend on these alone, so a release can add a setting
        without retraining anyone's models.
        """
        values = self.model_dump(mode="json", exclude_defaults=True, exclude=exclude)
        return _without_empty_sections(self, values)


def _without_empty_sections(settings: Settings, values: dict[str, Any]) -> dict[str, Any]:
    """A section whose only changes were excluded is as good as unchanged."""
    for key in list(values):
        if isinstance(section := getattr(settings, key), Settings):
            values[key] = _without_empty_sections(section, values[key])
            # An optional section means something by being there, as `early_stop: {}` does.
            if not values[key] and isinstance(type(settings).model_fields[key].default, Settings):
                del values[key]
    return values


def canonical_json(data: Any) -> str:
    return json.dumps(data, sort_keys=True, separators=(",", ":"))


def _as_list(value: Any) -> Any:
    """Lists also come as text, from a table's cell or a command line."""
    if isinstance(value, str):
        return re.findall(r"[^\s,;\[\]()]+", value)
    return [value] if isinstance(value, int | float) else value


def _as_triple(value: Any) -> Any:
    items = _as_list(value)
    if not isinstance(items, list | tuple) or len(items) not in (1, 3):
        raise ValueError(f"found {value!r}; give three numbers in z,y,x order, or one for all")
    return list(items) * (3 // len(items))


def _check_odd(size: Vec3) -> Vec3:
    if any(n % 2 == 0 for n in size):
        nearest = [n | 1 for n in size]
        raise ValueError(f"found {list(size)}, which has no centre voxel; use odd sizes: {nearest}")
    return size


def _check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise ValueError(
            f"found {name!r}; a name becomes a file name, so use up to 100 letters, digits "
            "and _ . + -, and start with a letter or digit"
        )
    return name


Listed = BeforeValidator(_as_list)
Triple = BeforeValidator(_as_triple)
Share = Annotated[float, Field(ge=0, le=1)]
Probability = Annotated[float, Field(gt=0, lt=1)]
Name = Annotated[str, AfterValidator(_check_name)]
Point = Annotated[tuple[int, int, int], Triple]
Extent = Annotated[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt], Triple]
Size = Annotated[tuple[PositiveInt, PositiveInt, PositiveInt], Triple]
OddSize = Annotated[Size, AfterValidator(_check_odd)]
Nanometres = Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], Triple]
Ids = Annotated[tuple[int, ...], Listed, AfterValidator(lambda ids: tuple(sorted(set(ids))))]


@contextmanager
def explained(source: str) -> Iterator[None]:
    """Turn a validation error into a message that gives each faulty key of `source` a line."""
    try:
        yield
    except ValidationError as error:
        lines = []
        for problem in error.errors():
            # Tags of unions are written <tag>, and are no part of what the user typed.
            keys = [key for key in problem["loc"] if not str(key).startswith(("<", "[key]"))]
            where = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
            if problem["type"] == "value_error":
                text = str(problem["ctx"]["error"])
            elif problem["type"] == "missing":
                text = "this key is required"
            elif problem["type"] == "model_type":
                text = f"found {problem['input']!r}; write keys and values here"
            else:
                text = (
                    f"found {problem['input']!r}; {problem['msg'][0].lower()}{problem['msg'][1:]}"
                )
            lines.append(f"{where.lstrip('.')}: {text}" if where else text)
        raise UserError(f"{source}: " + "\n  ".join(lines)) from None
