"""Making clients exactly equal where the penalty has fused them.

An iterate keeps tiny differences on fused edges, and a norm charges for them in proportion. Averaging over
each fused set removes that charge, so the objective's error becomes about its square. Where few sets are
left, the coordinator also solves the reduced problem in which each set is one client.
"""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

from fedgtv.arrays import Array
from fedgtv.solvers.base import Saddle
from fedgtv.solvers.coarse import CoarseLevel
from fedgtv.solvers.edges import edges_of
from fedgtv.solvers.patches import membership, without_isolated
from fedgtv.solvers.penalties import Penalty
from fedgtv.solvers.pooled import times
from fedgtv.solvers.problem import Problem

REWEIGHTINGS = 8
MOST_REDUCED = 800  # unknowns of a reduced problem, for each output


def fused_pairs(problem: Problem, saddle: Saddle) -> Array:
    """(pairs, 2): the federation positions of neighbours whose dual the penalty leaves unchanged."""
    edges, sigma = edges_of(problem), saddle.sigma
    ascent = saddle.duals + edges.incidence @ (sigma * saddle.vectors)
    fused = (problem.penalty.dual_prox(ascent.copy(), edges.weights, sigma) == ascent).all(axis=1)
    return problem.positions[edges.ends[fused]]


def fused_sets(coupling: sparse.csr_array, pairs: Array) -> Array:
    """Each client's set, which `pairs` connect; -1 for a client without neighbours."""
    links = sparse.csr_array((np.ones(len(pairs)), tuple(pairs.T)), coupling.shape)
    return without_isolated(connected_components(links, directed=False)[1], coupling)


def means(W: Array, sets: Array) -> Array:
    members = membership(sets, sets.max() + 1)
    return members.T @ W / members.sum(axis=0)[:, None]


def reduced_solution(coarse: CoarseLevel, penalty: Penalty, start: Array, gradients: Array) -> Array:
    """Better vectors for the fused sets, which are the patches of `coarse`, from their summed gradients.

    This is iteratively reweighted least squares: each step bounds the Euclidean norm by a quadratic.
    """
    edges, blocks = sparse.triu(coarse.between(weighted=True), format="coo"), coarse.blocks
    (count, width, _), V = blocks.shape, start
    losses = linalg.block_diag(*blocks)
    for _ in range(REWEIGHTINGS):
        differences = V[edges.row] - V[edges.col]
        squares = np.einsum("ij,ij->i", differences, differences)
        if not squares.all():
            break
        laplacian = np.zeros((count, count))
        laplacian[edges.row, edges.col] = -edges.data * penalty.value(differences) / squares
        laplacian += laplacian.T
        np.fill_diagonal(laplacian, -laplacian.sum(axis=1))
        residuals = gradients + times(blocks, V - start) + laplacian @ V
        try:
            step = np.linalg.solve(
                losses + np.kron(laplacian, np.eye(width)), residuals.reshape(count * width, -1)
            )
        except np.linalg.LinAlgError:  # two sets have become one
            break
        V = V - step.reshape(V.shape)
    return V


def objective(problem: Problem, X: Array) -> float:
    """This node's part of the objective. X has a row for each column of the coupling."""
    edges = edges_of(problem)
    value = float(problem.losses.value(X[: problem.n_clients]).sum())
    return value + edges.penalty(problem.penalty, edges.incidence @ X)
