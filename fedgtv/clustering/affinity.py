"""Affinities: checking a given one, and building one from feature rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import networkx as nx
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.utils import check_array

from fedgtv.clustering.limits import require_memory
from fedgtv.errors import InputError

ASYMMETRY_FROM_ROUNDING = 1e-5  # relative to the largest weight; covers single precision
NEGATIVE_WEIGHTS = "weights must be finite and not negative (Negative values in data)"  # scikit-learn's words
BYTES_PER_KERNEL_ENTRY = 12  # the kernel, and the block solver's copy in single precision


@dataclass(frozen=True)
class LandmarkKernel:
    """W = Z K Z', never formed: Z (n, m) ties each node to a landmark, and K (m, m) is their kernel."""

    membership: sparse.csr_array
    kernel: Any  # dense, or sparse where the landmarks are a table's different rows

    @property
    def shape(self) -> tuple[int, int]:
        return self.membership.shape[0], self.membership.shape[0]

    def __matmul__(self, X: np.ndarray) -> np.ndarray:
        return self.membership @ (self.kernel @ (self.membership.T @ X))


Weights: TypeAlias = np.ndarray | sparse.csr_array | LandmarkKernel


def symmetric_product(W: Weights, X: np.ndarray) -> np.ndarray:
    """W X as W'X, which for a thin X is up to twice as fast: no sum waits for the one before it."""
    return W @ X if isinstance(W, LandmarkKernel) else (X.T @ W).T


@dataclass(frozen=True)
class Affinity:
    """Symmetric, non-negative weights whose row sums `degrees` are all positive."""

    weights: Weights
    degrees: np.ndarray

    def components(self) -> np.ndarray:
        """Each node's connected component, numbered from 0."""
        W = self.weights
        links = W.kernel if isinstance(W, LandmarkKernel) else W
        if isinstance(links, np.ndarray) and links[np.argmax(links.sum(axis=1))].all():
            return np.zeros(len(self.degrees), dtype=np.intp)
        labels = connected_components(sparse.csr_array(links > 0), directed=False)[1]
        return labels[W.membership.indices] if isinstance(W, LandmarkKernel) else labels


def as_affinity(W: Any) -> Affinity:
    """Check a matrix or a networkx graph.

    Self-loops count once towards the degree, and repeated entries of a sparse matrix or a multigraph add up.
    An isolated node gets a self-loop as heavy as the smallest degree, so it is a component like any other.
    """
    if isinstance(W, Affinity):
        return W
    if isinstance(W, LandmarkKernel):
        return Affinity(W, W @ np.ones(W.shape[0]))
    nodes = list(W) if isinstance(W, nx.Graph) else None
    W = _square_matrix(W)
    names = nodes or range(W.shape[0])
    with np.errstate(invalid="ignore", over="ignore"):
        degrees = W @ np.ones(W.shape[0])
    if not np.isfinite(degrees).all() or (W.data if sparse.issparse(W) else W).min(initial=0) < 0:
        raise _bad_weight(W, names)
    if _looks_asymmetric(W, degrees):
        W = _symmetrized(W, names)
        degrees = W @ np.ones(W.shape[0])
    isolated = degrees == 0
    if isolated.any():
        loops = isolated * (1.0 if isolated.all() else degrees[~isolated].min())
        W, degrees = W + sparse.diags_array(loops, format="csr"), degrees + loops
    return Affinity(W, degrees)


def _square_matrix(W: Any) -> Any:
    try:
        if isinstance(W, nx.Graph):
            W = nx.to_scipy_sparse_array(W, dtype=float)
        # Not a number and infinity get a message that names their edge.
        W = check_array(W, accept_sparse="csr", dtype=float, order="C", ensure_all_finite=False)
    except (TypeError, ValueError, nx.NetworkXError) as error:
        raise _refusal(
            "the affinity must be a square matrix of real numbers or a networkx graph", error
        ) from error
    W = sparse.csr_array(W) if sparse.issparse(W) else W
    if W.shape[0] != W.shape[1]:
        raise InputError(
            f"the affinity must be a square matrix, not of shape {W.shape}"
            f"{' and with NaN or inf' * (not np.isfinite(W.sum()))}; "
            "for feature rows use affinity='rbf' or 'nearest_neighbors'"
        )
    return W


def _bad_weight(W: Any, names: Sequence[Any]) -> InputError:
    edges = sparse.coo_array(W)
    for at in np.flatnonzero(~np.isfinite(edges.data) | (edges.data < 0))[:1]:
        return InputError(
            f"edge ({names[edges.row[at]]!r}, {names[edges.col[at]]!r}) has weight {edges.data[at]}; "
            + (
                "weights must be finite and not negative, so no NaN or inf"
                if not edges.data[at] < 0
                else NEGATIVE_WEIGHTS
            )
        )
    return InputError("the weights are so large that their sum overflows; scale them down")


def _looks_asymmetric(W: Any, degrees: np.ndarray) -> bool:
    # Two products with a random vector cost far less than a transpose.
    probe = np.random.default_rng(0).uniform(-1, 1, len(degrees))
    return bool((np.abs(W @ probe - probe @ W) > 1e-12 * degrees).any())


def _symmetrized(W: Any, names: Sequence[Any]) -> Any:
    difference = abs(W - W.T)
    i, j = np.unravel_index(difference.argmax(), W.shape)
    if difference[i, j] > ASYMMETRY_FROM_ROUNDING * W.max():
        raise InputError(
            f"the affinity is not symmetric: edge ({names[i]!r}, {names[j]!r}) has weight {W[i, j]} one way "
            f"and {W[j, i]} the other; pass (W + W.T) / 2 or an undirected graph"
        )
    return (W + W.T) / 2


def feature_rows(X: Any) -> np.ndarray:
    try:
        return check_array(X, dtype=float)
    except (TypeError, ValueError) as error:
        raise _refusal("the rows must be a dense (n, d) table of finite numbers", error) from error


class _WrongType(InputError, TypeError):
    """Bad input that scikit-learn's users expect to catch as a TypeError."""


def _refusal(rule: str, error: Exception) -> InputError:
    kind = _WrongType if isinstance(error, TypeError) else InputError
    return kind(f"{rule}: {str(error).splitlines()[0]}")


def rbf_affinity(X: np.ndarray, gamma: float | None) -> Affinity:
    """exp(-gamma ||x - y||^2) between different rows, with gamma = 1/d unless given."""
    require_memory(
        BYTES_PER_KERNEL_ENTRY * len(X) ** 2,
        f"a dense kernel on {len(X):,} rows",
        "use the affinity 'nearest_neighbors'",
    )
    kernel = rbf_kernel(X - X.mean(axis=0), gamma=gamma)  # centred, or a large offset swamps the distances
    np.fill_diagonal(kernel, 0)
    return as_affinity(kernel)
