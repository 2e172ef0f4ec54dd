"""The base class of all settings, their shared field types, and readable validation errors."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Self, Union, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    GetPydanticSchema,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    ValidationError,
    model_validator,
)

from ffnflow.errors import UserError, suggest
from ffnflow.geometry import Vec3
from ffnflow.settings import limits


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        """Name each one with its likely spelling, beside the section's other faults."""
        if not isinstance(data, dict) or data.keys() <= cls.model_fields.keys():
            return validate({} if data is None else data)  # None: a section with nothing under it
        unknown = [key for key in data if key not in cls.model_fields]
        problems: list[tuple[Any, str]] = [
            ((), f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}") for key in unknown
        ]
        try:
            validate({key: value for key, value in data.items() if key not in unknown})
        except ValidationError as error:
            problems += [(one["loc"], _describe(one)) for one in error.errors()]
        details: list[Any] = [
            {"type": "value_error", "loc": place, "input": data, "ctx": {"error": text}}
            for place, text in problems
        ]
        raise ValidationError.from_exception_data(cls.__name__, details)

    def changed(self, exclude: Any = None) -> dict[str, Any]:
        """The values that differ from their defaults."""
        values = self.model_dump(mode="json", exclude_defaults=True, exclude=exclude)
        return _without_empty_sections(self, values)


def _without_empty_sections(settings: Settings, values: dict[str, Any]) -> dict[str, Any]:
    """Drop the sections whose only changes were excluded."""
    for key in list(values):
        if isinstance(section := getattr(settings, key), Settings):
            values[key] = _without_empty_sections(section, values[key])
            # An optional section means something by being there, as `early_stop: {}` does.
            if not values[key] and isinstance(type(settings).model_fields[key].default, Settings):
                del values[key]
    return values


def given_value(section: Any, key: str, default: Any = None) -> Any:
    """A key of a section, before or after its validation."""
    if isinstance(section, dict):
        return section.get(key, default)
    return getattr(section, key, default)


def chosen_by(choose: Callable[[Any, Sequence[Any]], type]) -> GetPydanticSchema:
    """Mark a union of sections, of which `choose(value, members)` picks one or refuses the value.

    Only that member's faults are then reported.
    """

    def schema(union: Any, handler: Any) -> Any:
        members = get_args(union)

        def checked(value: Any) -> Any:
            choose(value, members)  # a discriminator may not raise
            return value

        tagged: Any = tuple(Annotated[one, Tag(f"<{one.__name__}>")] for one in members)
        by_tag = Discriminator(lambda value: f"<{choose(value, members).__name__}>")
        return handler(Annotated[Union[tagged], by_tag, BeforeValidator(checked)])  # noqa: UP007

    return GetPydanticSchema(schema)


def canonical_json(data: Any) -> str:
    return json.dumps(data, sort_keys=True, separators=(",", ":"))


def _as_list(value: Any) -> Any:
    """Make a list of one number, or of the text of a table's cell or a command line."""
    if isinstance(value, str):
        return re.findall(r"[^\s,;\[\]()]+", value)
    return [value] if isinstance(value, int | float) else value


def _as_triple(value: Any) -> Any:
    items = _as_list(value.replace("×", " ") if isinstance(value, str) else value)
    if not isinstance(items, list | tuple) or len(items) not in (1, 3):
        raise ValueError(f"found {value!r}; give three numbers in z,y,x order, or one for all")
    return list(items) * 3 if len(items) == 1 else list(items)


def _check_not_rounded(value: Any) -> Any:
    if isinstance(value, float) and abs(value) >= 2**53:
        raise ValueError(f"found {value!r}, which has been rounded; write the id in digits alone")
    return value


def _check_odd(size: Vec3) -> Vec3:
    if any(n % 2 == 0 for n in size):
        nearest = [n | 1 for n in size]
        raise ValueError(f"found {list(size)}, which has no centre voxel; use odd sizes: {nearest}")
    return size


def _check_window(size: Vec3) -> Vec3:
    if max(size) > limits.SIDE or math.prod(size) > limits.WINDOW_VOXELS:
        most = f"{limits.SIDE:,} on a side and {limits.WINDOW_VOXELS:,} voxels"
        raise ValueError(f"found {list(size)}; it is held in memory, so use at most {most}")
    return size


def _check_name(name: str) -> str:
    name = unicodedata.normalize("NFC", name)  # macOS writes an accent as a character of its own
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise ValueError(
            f"found {name!r}; a name becomes a file name, so use up to 100 letters, digits "
            "and _ . + -, and start with a letter or digit"
        )
    return name


Listed = BeforeValidator(_as_list)
Triple = BeforeValidator(_as_triple)
Fraction = Annotated[float, Field(ge=0, le=1)]
Probability = Annotated[float, Field(gt=0, lt=1)]
Name = Annotated[str, AfterValidator(_check_name)]
Point = Annotated[tuple[int, int, int], Triple]
Extent = Annotated[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt], Triple]
Size = Annotated[tuple[PositiveInt, PositiveInt, PositiveInt], Triple]
WindowSize = Annotated[Size, AfterValidator(_check_window)]
OddSize = Annotated[WindowSize, AfterValidator(_check_odd)]
Batch = Annotated[int, Field(ge=1, le=limits.BATCH)]
Samples = Annotated[int, Field(ge=1, le=limits.SAMPLES)]
Nanometres = Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], Triple]
_Id = Annotated[int, BeforeValidator(_check_not_rounded)]
Ids = Annotated[tuple[_Id, ...], Listed, AfterValidator(lambda ids: tuple(sorted(set(ids))))]


def _describe(problem: Any) -> str:
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    if problem["type"] == "missing":
        return "this key is required"
    cure = problem["msg"][0].lower() + problem["msg"][1:]
    if problem["type"] == "model_type":
        cure = "write keys and values here"
    return f"found {problem['input']!r:.200}; {cure}"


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
            prefix = f"{where.lstrip('.')}: " if where else ""
            lines.append(prefix + _describe(problem))
        raise UserError(f"{source}: " + "\n  ".join(lines)) from None
