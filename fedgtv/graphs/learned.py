"""Settings of the learned graph."""

from dataclasses import dataclass
from typing import Any

from fedgtv.support import checks


@dataclass(frozen=True)
class Learned:
    """Alternate solving and rewiring: each client links to the models that fit its own rows best.

    start: the first graph, as any other value of `graph`; by default k nearest neighbours.
    neighbours: how many clients each one links to; by default 8, and fewer in a small federation.
    candidates: how many random clients each one scores in a pass, besides those near it in the graph.
    passes: the most passes of rewiring; by default it depends on the model's cost.
    cut: whether to end by cutting the edges between clusters, where validation agrees.
    """

    start: Any = None
    neighbours: int | None = None
    candidates: int = 40
    passes: int | None = None
    cut: bool = True

    def __post_init__(self) -> None:
        checks.whole("candidates", self.candidates)
        checks.flag("cut", self.cut)
        for name in ("neighbours", "passes"):
            if getattr(self, name) is not None:
                checks.whole(name, getattr(self, name))

    def degree(self, n_clients: int) -> int:
        return self.neighbours or min(8, max(1, n_clients // 8))
