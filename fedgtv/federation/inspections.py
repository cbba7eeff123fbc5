"""The round trips that follow a solver's own: verifying its result, and averaging fused clients."""

from dataclasses import dataclass

import numpy as np

from fedgtv.arrays import Array
from fedgtv.federation.messages import Payload
from fedgtv.federation.node import Node, Request
from fedgtv.federation.routes import NodeLostError, Relay
from fedgtv.federation.steps import as_reply, solve_in_hand
from fedgtv.solvers import fusing, verification
from fedgtv.solvers.base import Scalars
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
    """The node's part of the objective at other vectors, which it keeps in case `End` accepts them."""

    columns: Array

    def perform(self, node: Node) -> Payload:
        _, problem, state = solve_in_hand(node)
        state["proposed"] = self.columns[: problem.n_clients].copy()
        return {"sums": {"objective": fusing.objective(problem, self.columns)}}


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


def fusing_pays(relay: Relay) -> bool:
    """Propose the mean of each fused set to its clients, and say whether that lowers the objective."""
    federation, routes = relay.federation, relay.routes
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
    pairs, before = np.concatenate([reply["pairs"] for reply in replies.values()]), relay.add_up(replies)
    if not len(pairs):
        return False
    averaged = fusing.averaged(W, pairs)
    after = relay.add_up(relay.ask(lambda node: Propose(averaged[routes[node].columns])))
    federation.history.record(W.nbytes + relay.coupling.nnz * W[0].nbytes)
    return bool(after["objective"] < before["objective"])
