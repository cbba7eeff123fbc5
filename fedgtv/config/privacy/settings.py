"""The `privacy` option."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from numbers import Real
from typing import Any

from fedgtv.errors import InputError
from fedgtv.support import checks

UNIT = "one row of one client, replaced by any other"
LEAST_EPSILON, MOST_EPSILON = 1e-3, 1e4
LEAST_DELTA, MOST_DELTA = 1e-10, 0.01
MOST_STEPS = 100_000


@dataclass(frozen=True)
class Privacy:
    """docs/privacy.md describes each setting. `classes`, `ranges` and `categories` are public knowledge."""

    epsilon: float
    delta: float = 1e-6
    clip: float = 1.0
    steps: int = 40
    step_size: float = 0.5
    score_clip: float = 4.0
    graph_share: float = 0.3
    score_share: float = 0.1
    classes: Sequence[Any] | None = None
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    categories: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    nameless = True

    def __post_init__(self) -> None:
        for name, least, most in (
            ("epsilon", LEAST_EPSILON, MOST_EPSILON),
            ("delta", LEAST_DELTA, MOST_DELTA),
        ):
            if checks.number(name, getattr(self, name), positive=True, at_most=most) < least:
                raise InputError(f"{name} must be at least {least:g}, not {getattr(self, name)!r}")
        for name in ("clip", "step_size", "score_clip", "graph_share", "score_share"):
            checks.number(name, getattr(self, name), positive=True, at_most=1e6)
        checks.number("steps", checks.whole("steps", self.steps), at_most=MOST_STEPS)
        if self.graph_share + self.score_share >= 1:
            raise InputError(
                "graph_share and score_share together must stay below 1; the rest is for training"
            )
        if self.classes is not None:
            _check_labels("classes", self.classes)
        for name, labels in _table("categories", self.categories).items():
            _check_labels(f"the categories of {name!r}", labels)
        for name, ends in _table("ranges", self.ranges).items():
            numbers = isinstance(ends, list | tuple) and all(isinstance(end, Real) for end in ends)
            if not (numbers and len(ends) == 2 and 0 < ends[1] - ends[0] < math.inf):
                raise InputError(f"the range of {name!r} must be [low, high], not {ends!r}")
        if find_spec("dp_accounting") is None:
            raise InputError("privacy needs the package dp-accounting: pip install 'fedgtv[privacy]'")


def _table(name: str, table: Any) -> Mapping[str, Any]:
    if not isinstance(table, Mapping) or not all(isinstance(column, str) for column in table):
        raise InputError(f"{name} must be a table with an entry for each column's name, not {table!r}")
    return table


def _check_labels(name: str, labels: Any) -> None:
    listed = isinstance(labels, list | tuple) and len(labels) >= 2
    alike = listed and any(all(isinstance(label, kind) for label in labels) for kind in (str, Real))
    if not alike or len(set(labels)) < len(labels):
        raise InputError(f"{name} must be a list of two or more different texts or numbers, not {labels!r}")
