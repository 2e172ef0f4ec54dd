"""Named sums. Ratios are taken only after summing over examples and ranks."""

from collections.abc import Mapping


class Counts(dict[str, float]):
    """Python ints stay exact at any size, and a name that was never counted reads as 0."""

    def __missing__(self, key: str) -> float:
        return 0

    def __add__(self, other: Mapping[str, float]) -> "Counts":
        return Counts({**self, **{key: self[key] + value for key, value in other.items()}})

    def __sub__(self, other: Mapping[str, float]) -> "Counts":
        return self + {key: -value for key, value in other.items()}


def ratio(part: float, whole: float) -> float:
    """part / whole, or 0 where nothing was counted, as before a network predicts anything."""
    return part / whole if whole else 0.0
