"""What a result was made from. Jobs, trainings and the commands' outputs all go by this."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ffnflow.settings.base import Settings, canonical_json


def digest(data: Any) -> str:
    return hashlib.sha256(canonical_json(data).encode()).hexdigest()


@dataclass(frozen=True)
class Provenance:
    revision: int  # of the code that makes such results
    settings: dict[str, Any]  # with the defaults, so that changing one is noticed
    inputs: dict[str, Any]  # by name: a digest of the content, or plain facts about it
    chosen: dict[str, Any] = field(default_factory=dict)  # the settings that are no defaults

    @staticmethod
    def of(
        revision: int, settings: Settings, inputs: Mapping[str, Any], without: Any = None
    ) -> "Provenance":
        """`without` are the settings that do not decide the result, as for pydantic's `exclude`."""
        resolved = settings.model_dump(mode="json", exclude=without)
        as_stored = json.loads(json.dumps(inputs))
        return Provenance(revision, resolved, as_stored, settings.changed(without))

    def to_json(self) -> dict[str, Any]:
        return {"revision": self.revision, "settings": self.settings, "inputs": self.inputs}

    @property
    def digest(self) -> str:
        return digest(self.to_json())[:16]

    def changes_since(self, earlier: "Provenance") -> list[str]:
        """What differs, in words. With nothing, a result made from `earlier` is current."""
        changes = list(_changed_settings(earlier.settings, self.settings, self.chosen, ""))
        names = sorted(self.inputs.keys() | earlier.inputs.keys())
        changes += [name for name in names if self.inputs.get(name) != earlier.inputs.get(name)]
        return changes if self.revision == earlier.revision else ["ffnflow's method", *changes]


def _changed_settings(old: Any, new: Any, chosen: Any, path: str) -> Iterator[str]:
    """A setting that the old record lacks was added since, and its default changes nothing."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | chosen.keys()):
            inner = f"{path}.{key}".lstrip(".")
            yield from _changed_settings(old.get(key), new.get(key), chosen.get(key) or {}, inner)
    elif old != new:
        change = f"{json.dumps(old)} → {json.dumps(new)}"
        yield f"{path} ({change})" if len(change) < 60 else path
