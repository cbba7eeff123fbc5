"""The natural scale of alpha, and validation along a path of alphas."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.evaluation.limits import limits_of
from fedgtv.evaluation.paired import DECISIVE, gain, paired_z_score
from fedgtv.federation.clients import Clients
from fedgtv.federation.handles import Models
from fedgtv.federation.operations import Steepness

LOWEST, HIGHEST = -10, 6  # levels: half decades above the natural scale
CATCH_UP_STEPS = 8
FLAT = 5e-4  # a step that changes the loss by less than this share has reached a plateau


@dataclass(frozen=True)
class Scale:
    """What the clients' losses and gradients at the starting point say of their size."""

    pull: float = 1.0
    """The alpha times degree at which a client's coupling weighs about as much as its loss."""
    curvature: float = 1.0

    @classmethod
    def measure(cls, clients: Clients) -> "Scale":
        if "gradient" not in clients.learner.offers:
            return cls()
        value, slope = map(float, clients.run(Steepness()).values())
        if not (value and slope):
            return cls()
        # A quadratic with this value and slope has its minimum this far away.
        distance, size = 2 * value / np.sqrt(slope), clients.learner.size
        penalty = float(clients.plan.penalty.value(np.full((1, size), distance / np.sqrt(size)))[0])
        return cls(value / penalty, value / distance**2)

    def alpha(self, graph: sparse.csr_array, level: float) -> float:
        degree = graph.sum() / graph.shape[0] or 1.0
        return float(f"{self.pull / degree * 10 ** (level / 2):.2g}")


class Path:
    """Solves on one graph without a fold. `losses` holds each alpha's validation losses, summed by client."""

    def __init__(self, clients: Clients, graph: sparse.csr_array, start: Models | None) -> None:
        self.clients, self.graph, self.start = clients, graph, start
        self.limits = limits_of(clients)
        self.losses: dict[float, Array] = {}

    def visit(self, alpha: float) -> Array:
        def compute() -> dict[str, Any]:
            models = clients.copy(self.start) if self.start else clients.new_models()
            clients.solve(models, self.graph, alpha, tol=self.limits.tol, max_rounds=self.limits.rounds)
            return {"models": models, "losses": clients.evaluate(models, "validation").loss_sums}

        clients = self.clients
        outcome = clients.checkpointed("alpha", compute)
        if clients.learner.convex:  # for other models a warm start would favour the later alphas
            self.start = outcome["models"]
        self.losses[alpha] = outcome["losses"]
        return self.losses[alpha]

    def explore(self, alpha_at: Callable[[int], float], first: int, rival: Array | None) -> None:
        """Walk up and down from level `first`, while the loss changes and could still beat `rival`."""
        stride, middle = self.limits.stride, self.visit(alpha_at(first))
        restart = self.start
        for levels in (
            range(first + stride, HIGHEST + 1, stride),
            range(first - stride, LOWEST - 1, -stride),
        ):
            last, self.start = middle, restart
            for level in levels:
                if paired_z_score(min(self.losses.values(), key=np.sum), last) > DECISIVE:
                    break
                last, before = self.visit(alpha_at(level)), last
                outwards = (level > 0) == (levels.step > 0) and abs(level) > 2
                if outwards and abs(gain(last, before)) < FLAT:
                    break
                if rival is not None and _out_of_reach(rival, last, before):
                    break


def _out_of_reach(rival: Array, last: Array, before: Array) -> bool:
    return (
        paired_z_score(rival, last) > DECISIVE
        and (last - rival).sum() > CATCH_UP_STEPS * (before - last).sum()
    )
