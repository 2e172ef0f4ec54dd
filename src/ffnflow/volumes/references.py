"""How an array is named: `path:dataset`, followed by any options in brackets."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

_OPTION = re.compile(r" *\[ *(\d+|scale *= *\d+|equali[sz]e|bad *=[\d ,]+) *\]$")
OPTIONS = "[2], [scale=1], [equalise] and [bad=17 40]"
HEADERS = ("zarr.json", ".zarray", ".zgroup", ".zattrs", "attributes.json", "info")


@dataclass(frozen=True)
class Options:
    channel: int | None = None
    scale: int | None = None
    equalise: bool = False
    bad: tuple[int, ...] = ()  # sections


def split_options(reference: str) -> tuple[str, Options]:
    found: dict[str, tuple[int, ...]] = {}
    while match := _OPTION.search(reference):
        key = re.sub("[^a-z]", "", match[1])
        found[key] = (*found.get(key, ()), *map(int, re.findall(r"\d+", match[1])))
        reference = reference[: match.start()]
    channel, scale = found.get("", [None])[0], found.get("scale", [None])[0]
    equalise = "equalise" in found or "equalize" in found
    return reference, Options(channel, scale, equalise, found.get("bad", ()))


def split_reference(reference: str) -> tuple[Path, str | None]:
    """The path and the dataset. Either may hold colons, so the longest existing path wins."""
    text = os.path.expanduser(split_options(reference)[0])
    cuts = [len(text), *(i for i in reversed(range(len(text))) if text[i] == ":")]
    fallback = cuts[1] if len(cuts) > 1 else len(text)
    cut = next((i for i in cuts if os.path.exists(text[:i])), fallback)
    return Path(text[:cut]), text[cut + 1 :].strip("/") or None


def location(reference: str) -> Path:
    """The array's own folder, or else its file."""
    path, dataset = split_reference(reference)
    return path / dataset if dataset and (path / dataset).is_dir() else path


def without_equalising(reference: str) -> str:
    return re.sub(r"\[ *equali[sz]e *\]", "", reference)
