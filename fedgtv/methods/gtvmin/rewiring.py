"""Learning the graph: solve at a small alpha, then link each client to the models that fit its rows best."""

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.evaluation.limits import limits_of
from fedgtv.federation.clients import Clients
from fedgtv.federation.handles import Models
from fedgtv.federation.history import Tree
from fedgtv.graphs.learned import Learned
from fedgtv.graphs.matrices import from_neighbours
from fedgtv.methods.gtvmin.alphas import Scale
from fedgtv.methods.gtvmin.screening import chosen_means, expects_attacks, screened

NEARBY = 16  # candidates drawn from the neighbours, and as many from theirs
PROGRESS = 0.03  # a pass that lowers the chosen models' loss by less than this share makes no progress
PATIENCE = 2


def rewire(
    clients: Clients, settings: Learned, scale: Scale, graph: sparse.csr_array, start: Models | None
) -> tuple[sparse.csr_array, Models]:
    """The rewired graph, and the models on the last but one."""
    limits = limits_of(clients)

    def one_pass(state: Tree) -> Tree:
        graph, models = state["graph"], state["models"]
        alpha = scale.alpha(graph, limits.pass_level)
        clients.solve(models, graph, alpha, tol=limits.tol, max_rounds=limits.pass_rounds)
        parameters = clients.fetch(models)
        random = np.random.default_rng([clients.schema.seed, len(clients.history)])
        candidates = _candidates(graph, state["chosen"], settings.candidates, random)
        losses = clients.candidate_losses(parameters, candidates, models)
        chosen, loss = _best(candidates, losses, settings.degree(clients.n_clients), clients.counts > 0)
        stalled = 0 if loss < (1 - PROGRESS) * state["loss"] else state["stalled"] + 1
        graph = _linked(chosen, graph, clients.counts > 0)
        if expects_attacks(clients):
            graph = screened(clients, graph, alpha, models, chosen_means(parameters, chosen))
        return {
            "models": models,
            "graph": graph,
            "chosen": chosen,
            "loss": min(loss, state["loss"]),
            "stalled": stalled,
            "passes": state["passes"] + 1,
            "done": stalled >= PATIENCE or state["passes"] + 1 >= (settings.passes or limits.passes),
        }

    models = clients.copy(start) if start else clients.new_models()
    if expects_attacks(clients) and start is None:
        graph = screened(clients, graph, scale.alpha(graph, limits.pass_level), models, clients.fetch(models))
    begin = {"graph": graph, "chosen": np.empty((clients.n_clients, 0), int), "loss": np.inf, "stalled": 0}
    end = clients.repeat("rewire", {**begin, "models": models, "passes": 0}, one_pass)
    return end["graph"], end["models"]


def _candidates(graph: sparse.csr_array, chosen: Array, n_random: int, random: np.random.Generator) -> Array:
    """(n, c), sorted by row: last pass's choices, some neighbours, some of theirs, and random clients."""
    n = graph.shape[0]
    if n <= chosen.shape[1] + 2 * NEARBY + n_random:
        return np.tile(np.arange(n), (n, 1))
    own = np.repeat(np.arange(n)[:, None], NEARBY, axis=1)
    near = _random_neighbours(graph, own, random)
    parts = np.where(chosen < 0, own[:, :1], chosen), near, _random_neighbours(graph, near, random)
    return np.sort(np.hstack([*parts, random.integers(n, size=(n, n_random))], dtype=np.int32), axis=1)


def _random_neighbours(graph: sparse.csr_array, clients: Array, random: np.random.Generator) -> Array:
    """A neighbour of each of `clients`, or the client itself where it has none."""
    degrees = np.diff(graph.indptr)[clients]
    entries = graph.indptr[clients] + (random.random(clients.shape) * degrees).astype(int)
    return np.where(degrees > 0, np.append(graph.indices, 0)[entries], clients)


def _best(candidates: Array, losses: Array, count: int, has_rows: Array) -> tuple[Array, float]:
    """Each client's best distinct candidates, with -1 for none, and their mean loss."""
    barred = (candidates == np.arange(len(candidates))[:, None]) | ~has_rows[candidates] | ~has_rows[:, None]
    barred[:, 1:] |= candidates[:, 1:] == candidates[:, :-1]
    losses = np.where(barred, np.inf, losses)
    # Single precision, so that the rounding from one placement on nodes or another seldom breaks a tie.
    with np.errstate(over="ignore"):
        order = np.argsort(losses.astype(np.float32), axis=1, kind="stable")[:, :count]
    losses = np.take_along_axis(losses, order, axis=1)
    found = np.isfinite(losses)
    chosen = np.where(found, np.take_along_axis(candidates, order, axis=1), -1)
    return chosen, float(losses[found].mean()) if found.any() else 0.0


def _linked(chosen: Array, before: sparse.csr_array, has_rows: Array) -> sparse.csr_array:
    """A client without rows cannot choose, so it keeps the edges that it had."""
    graph = from_neighbours(chosen)
    if has_rows.all():
        return graph
    old = before.tocoo()
    kept = ~(has_rows[old.row] & has_rows[old.col])
    return graph + sparse.csr_array((np.ones(kept.sum()), (old.row[kept], old.col[kept])), graph.shape)
