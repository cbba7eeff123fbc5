"""Newton's method with distributed, block-preconditioned conjugate gradient."""

from dataclasses import dataclass

import numpy as np

from fedgtv.solvers.base import Progress, Scalars, Solver, State, coupling_gradient, dot
from fedgtv.solvers.problem import Heard, Problem

ROUNDING = 4 * np.finfo(float).eps
LOOSEST_FORCING = 0.2  # far from the solution, a Newton system is solved to this share of its residual
SHORTEST_STEP = 2.0**-30


@dataclass(frozen=True)
class ConjugateGradient(Solver):
    """Solves (H + 2 alpha Laplacian) step = -gradient, preconditioned by each client's H_i + 2 alpha d_i I.

    A quadratic loss needs one such solve; any other repeats it with a backtracking line search. In the
    Chronopoulos-Gear form both inner products of an iteration ride on its one round trip.
    """

    needs = ("gradient", "curvature")
    default_rounds = 10_000

    def node_step(self, problem: Problem, state: State, heard: Heard, order: Scalars) -> dict[str, float]:
        match order.get("phase", "check"):
            case "check":
                return self._check(problem, state, heard, order)
            case "iterate":
                return self._iterate(problem, state, heard, order)
            case "move" if problem.learner.quadratic:
                state["send"] = state["w"]
                return {}
            case "move":
                state["base"], state["move"] = state["w"], state["step"]
        state["send"] = state["base"] + order["length"] * state["move"]
        return {}

    def _check(self, problem: Problem, state: State, heard: Heard, order: Scalars) -> dict[str, float]:
        """Measure the true residual at w, and start conjugate gradient from there."""
        W = state["w"] = state["send"].copy()
        pull = coupling_gradient(problem, W, heard)
        state["r"] = -(problem.losses.gradient(W) + pull)
        state["p"], state["Ap"] = np.zeros(W.shape), np.zeros(W.shape)
        sums = self._precondition(problem, state, order)
        sums["residual"] = sums["estimate"]
        # At a huge alpha the coupling gradient cannot be computed more exactly than this.
        sums["rounding"] = float((2 * ROUNDING * problem.degree) ** 2 @ np.einsum("ij,ij->i", W, W))
        if not problem.learner.quadratic:
            state["step"] = np.zeros(W.shape)
            sums["objective"] = float(problem.losses.value(W).sum()) + dot(W, pull) / 2
        return sums

    def _iterate(self, problem: Problem, state: State, heard: Heard, order: Scalars) -> dict[str, float]:
        p, Ap = state["p"], state["Ap"]
        p *= order["beta"]
        p += state["send"]
        Ap *= order["beta"]
        Ap += state["Az"]
        if len(heard.outsiders):
            Ap -= 2 * (problem.outside @ heard.outsiders)
        # With a quadratic loss every iterate is an improvement, which a solve that is cut short should keep.
        state["w" if problem.learner.quadratic else "step"] += order["length"] * p
        state["r"] -= order["length"] * Ap
        return self._precondition(problem, state, order)

    def _precondition(self, problem: Problem, state: State, order: Scalars) -> dict[str, float]:
        """Send z = M^-1 r, and keep A z without the outsiders' part, which arrives next round."""
        curvature = problem.memo(
            "curvature",
            order.get("point", 0),
            lambda: problem.losses.curvature(state["w"], 2 * problem.degree),
        )
        r = state["r"]
        z = state["send"] = curvature.solve(r)
        Az = state["Az"] = problem.inside @ z
        Az *= -2
        Az += r if curvature.multiply is None else curvature.multiply(z)  # an exact M has M z = r
        return {"estimate": dot(r, r), "rz": dot(r, z), "zAz": dot(z, Az)}

    def coordinator_step(self, progress: Progress) -> Scalars | None:
        sums, memory = progress.sums, progress.memory
        if not sums:
            memory["point"] = memory.get("point", 0) + 1
            return {"phase": "check", "point": memory["point"]}
        if "residual" in sums:
            if sums["residual"] <= max(progress.target, sums["rounding"]):
                return None
            if self._overshot(sums, memory) and memory["line"] > SHORTEST_STEP:
                memory["line"] /= 2
                return {"phase": "backtrack", "length": memory["line"]}
            self._begin_newton_step(progress)
        elif sums["estimate"] <= memory["goal"]:
            return {"phase": "move", "length": 1.0}
        beta = sums["rz"] / memory["rz"] if memory["rz"] else 0.0
        pAp = sums["zAz"] - 2 * progress.crossing() - beta**2 * memory["pAp"]
        if min(pAp, sums["rz"]) <= 0:  # rounding has used up this Krylov space
            return {"phase": "move", "length": 1.0}
        memory.update(rz=sums["rz"], pAp=pAp)
        return {"phase": "iterate", "beta": beta, "length": sums["rz"] / pAp, "point": memory.get("point", 0)}

    def _overshot(self, sums: dict[str, float], memory: Scalars) -> bool:
        if "objective" not in memory:
            return False
        # Near the solution the objective's change drowns in rounding, and the residual decides.
        slack = 1e-8 * abs(memory["objective"]) if sums["residual"] < memory["residual"] else 0
        return bool(sums["objective"] > memory["objective"] + slack)

    def _begin_newton_step(self, progress: Progress) -> None:
        sums, memory = progress.sums, progress.memory
        goal = max(progress.target, sums["rounding"]) * 0.8
        if "objective" in sums:
            first = memory.setdefault("first", sums["residual"])
            forcing = min(LOOSEST_FORCING, (sums["residual"] / first) ** 0.25)
            goal = max(goal, forcing**2 * sums["residual"])
            memory["objective"] = sums["objective"]
        memory.update(goal=goal, residual=sums["residual"], line=1.0, rz=0.0, pAp=0.0)
