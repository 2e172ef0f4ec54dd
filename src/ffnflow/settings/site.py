"""A cluster's settings, from the profile's site.yaml and rules.yaml."""

import math
import re
import shlex
import string
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveInt, model_validator

from ffnflow.errors import UserError, suggest
from ffnflow.settings.base import Settings, explained
from ffnflow.settings.yaml_files import read_yaml

_PLACEHOLDERS = ("nodes", "ranks", "ranks_per_node", "cores")


def _minutes(limit: Any) -> Any:
    if not isinstance(limit, str) or limit.isdigit():
        return limit
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", limit.strip())):
        raise ValueError(f'found {limit!r}; give minutes, or "[D-]H:MM:SS" such as "1-12:00:00"')
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return (24 * days + hours) * 60 + minutes + math.ceil(seconds / 60)


def _check_launcher(launcher: str) -> str:
    for _, name, _, _ in string.Formatter().parse(launcher):
        if name is not None and name not in _PLACEHOLDERS:
            raise ValueError(f"unknown placeholder {{{name}}}. {suggest(name, _PLACEHOLDERS)}")
    return launcher


def _check_word(word: str) -> str:
    if shlex.quote(word) != word or ":" in word:
        raise ValueError(f"found {word!r}; give the bare name, as `sinfo -o %G` shows it")
    return word


class RuleResources(Settings):
    place: Literal["login", "cpu", "gpu"]
    cores: PositiveInt = 1
    memory_mb: PositiveInt = 1000
    minutes: PositiveInt | None = None


class Site(Settings):
    """site.yaml explains each key, and holds its default."""

    account: str | None
    cpu_partition: str | None
    gpu_partition: str | None
    gpus_per_node: NonNegativeInt
    cpu_workers_per_node: PositiveInt
    gpu_type: Annotated[str, AfterValidator(_check_word)] | None
    gpu_option: Literal["gres", "gpus"]
    time_limit: Annotated[PositiveInt, BeforeValidator(_minutes)]
    warning_seconds: PositiveInt
    retries: NonNegativeInt
    max_memory_mb: PositiveInt
    coordinate_nodes: PositiveInt
    setup: Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v or [])]
    launcher: Annotated[str, AfterValidator(_check_launcher)]
    container: str | None
    python: str | None
    rules: dict[str, RuleResources]

    @model_validator(mode="after")
    def _leaves_time_to_train(self) -> Self:
        minutes = min(self.rules["train_model"].minutes or self.time_limit, self.time_limit)
        if 60 * minutes <= self.warning_seconds:
            raise ValueError(
                f"a time limit of {minutes} minutes leaves no time to train before the warning, "
                f"{self.warning_seconds} s from its end. Raise it, or lower warning_seconds"
            )
        return self


def load_site(profile: Path, shipped: Path) -> Site:
    """Read a profile. It may be older than this release, so the shipped one fills its gaps."""
    path = profile / "site.yaml"
    settings = read_yaml(shipped / "site.yaml") | read_yaml(path)
    rules = read_yaml(shipped / "rules.yaml")
    if (profile / "rules.yaml").exists():
        rules |= read_yaml(profile / "rules.yaml")
    changes = settings["rules"] or {}
    if not isinstance(changes, dict) or not all(isinstance(c, dict) for c in changes.values()):
        raise UserError(f"{path}: rules: found {changes!r}; write {{train_model: {{cores: 8}}}}.")
    for rule, change in changes.items():
        if rule not in rules:
            raise UserError(f"{path}: rules: unknown rule {rule!r}. {suggest(str(rule), rules)}")
        rules[rule] |= change
    with explained(str(path)):
        return Site.model_validate(settings | {"rules": rules})
