"""The round trips that follow a solver's own: verifying its result, and averaging fused clients."""

from dataclasses import dataclass

import numpy as np

from fedgtv.arrays import Array
from fedgtv.federation.messages import Payload
from fedgtv.federation.node import Node, Request
from fedgtv.federation.routes import NodeLostError, Relay
from fedgtv.federation.steps import as_reply, solve_in_hand
from fedgtv.solvers import fusing, verification
from fedgtv.solvers.base import Report, Scalars
from fedgtv.solvers.penalties import Penalty
from fedgtv.solvers.verification import Verdict


@dataclass(frozen=True)
class Survey(Request, name="survey"):
    """The solution at the node's boundary, and the sums that give distances their scale."""

    patches: Payload | None

    def perform(self, node: Node) -> Payload:
        _, problem, state = solve_in_hand(node, self.patches)
        return {"send": state["w"][problem.boundary], **as_reply(verification.survey(problem, state["w"]))}


@dataclass(frozen=True)
class Measure(Request, name="measure"):
    yardsticks: Scalars
    outsiders: Array

    def perform(self, node: Node) -> Payload:
        solver, problem, state = solve_in_hand(node)
        X = np.concatenate([state["w"], self.outsiders])
        return as_reply(verification.measure(solver, problem, state, X, self.yardsticks))


@dataclass(frozen=True)
class Fused(Request, name="fused"):
    """The clients' vectors, their part of the objective, and the pairs of them that the penalty has fused."""

    def perform(self, node: Node) -> Payload:
        solver, problem, state = solve_in_hand(node)
        saddle = solver.saddle_point(state)
        assert saddle is not None
        sums = {"objective": fusing.objective(problem, saddle.vectors)}
        return {"vectors": state["w"], "pairs": fusing.fused_pairs(problem, saddle), "sums": sums}


@dataclass(frozen=True)
class Propose(Request, name="propose"):
    """The node's part of the objective at other vectors, which it keeps for `End` to accept.

    With `sets`, also the gradient and the curvature of each.
    """

    proposal: str
    columns: Array
    sets: Payload | None

    def perform(self, node: Node) -> Payload:
        _, problem, state = solve_in_hand(node, self.sets)
        W = state[self.proposal] = self.columns[: problem.n_clients].copy()
        report: Report = {"objective": fusing.objective(problem, self.columns)}
        if self.sets:
            report["gradient"] = problem.patches.sum(problem.losses.gradient(W))
            report["curvatures"] = problem.patches.curvatures(problem.losses, None)
        return as_reply(report)


def verify(relay: Relay, tol: float) -> Verdict:
    """Measure the distance from the clients' vectors to the solution, in two round trips."""
    history, patches = relay.federation.history, relay.new_patches()
    replies = relay.ask(lambda node: Survey(patches.get(node)), relay.boundary_shapes)
    history.record(0)
    surveyed, vectors = relay.add_up(replies), relay.gather(replies, np.zeros(relay.sent.shape))
    yardsticks = verification.yardsticks(relay.coarse, surveyed)
    replies = relay.ask(lambda node: Measure(yardsticks, vectors[relay.routes[node].outsiders]))
    history.record(relay.coupling.nnz * vectors.shape[1] * vectors.itemsize)
    return verification.verdict(relay.coarse, tol, surveyed, relay.add_up(replies))


def best_fusion(relay: Relay, penalty: Penalty) -> str | None:
    """Propose one vector for each fused set, and name the proposal that lowers the objective most, if any."""
    federation, routes, coarse = relay.federation, relay.routes, relay.coarse
    W = np.zeros((relay.coupling.shape[0], relay.sent.shape[1]))

    def shapes(node: int) -> dict[str, tuple[int, ...]]:
        return {"vectors": (len(routes[node].members), W.shape[1]), "pairs": (-1, 2)}

    replies = relay.ask(lambda node: Fused(), shapes)
    federation.history.record(W.nbytes)
    for node, reply in replies.items():
        W[routes[node].members] = reply["vectors"]
        if reply["pairs"].dtype.kind != "i" or not np.isin(reply["pairs"], routes[node].columns).all():
            federation.lose(node, "its reply is malformed")
            raise NodeLostError
    pairs = np.concatenate([reply["pairs"] for reply in replies.values()])
    if not len(pairs):
        return None
    objectives: dict[str | None, float] = {None: relay.add_up(replies)["objective"]}
    sets = fusing.fused_sets(relay.coupling, pairs)

    def propose(name: str, vectors: Array) -> Scalars:
        proposed, views = np.where(sets[:, None] < 0, W, vectors[sets]), relay.new_patches()
        sums = relay.add_up(relay.ask(lambda n: Propose(name, proposed[routes[n].columns], views.get(n))))
        federation.history.record(W.nbytes + relay.coupling.nnz * W[0].nbytes)
        objectives[name] = sums["objective"]
        return sums

    means = fusing.means(W, sets)
    if coarse.refined and len(means) * coarse.typical_curvature.shape[0] <= fusing.MOST_REDUCED:
        coarse.regroup(sets)
    if "curvatures" in (sums := propose("means", means)):
        coarse.take(sums["curvatures"])
        propose("reduced", fusing.reduced_solution(coarse, penalty, means, sums["gradient"]))
    return min(objectives, key=objectives.__getitem__)
