"""Making clients exactly equal where the penalty has fused them.

An iterate keeps tiny differences on fused edges, and a norm charges for them in proportion. Averaging over
each fused set removes that charge, so the objective's error becomes about its square.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from fedgtv.arrays import Array
from fedgtv.solvers.base import Saddle
from fedgtv.solvers.edges import edges_of
from fedgtv.solvers.patches import membership
from fedgtv.solvers.problem import Problem


def fused_pairs(problem: Problem, saddle: Saddle) -> Array:
    """(pairs, 2): the federation positions of neighbours whose dual the penalty leaves unchanged."""
    edges, sigma = edges_of(problem), saddle.sigma
    ascent = saddle.duals + edges.incidence @ (sigma * saddle.vectors)
    fused = (problem.penalty.dual_prox(ascent.copy(), edges.weights, sigma) == ascent).all(axis=1)
    return problem.positions[edges.ends[fused]]


def averaged(W: Array, pairs: Array) -> Array:
    """W with each set that `pairs` connect at its mean."""
    links = sparse.csr_array((np.ones(len(pairs)), tuple(pairs.T)), (len(W), len(W)))
    count, labels = connected_components(links, directed=False)
    return (membership(labels, count).T @ W / np.bincount(labels)[:, None])[labels]


def objective(problem: Problem, X: Array) -> float:
    """This node's part of the objective. X has a row for each column of the coupling."""
    edges = edges_of(problem)
    value = float(problem.losses.value(X[: problem.n_clients]).sum())
    return value + edges.penalty(problem.penalty, edges.incidence @ X)
