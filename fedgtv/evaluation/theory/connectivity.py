"""A graph's Laplacian: its second smallest eigenvalue, and the quadratic form of its pseudo-inverse."""

import warnings
from collections.abc import Callable

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee
from scipy.sparse.linalg import lobpcg, splu

from fedgtv.arrays import Array
from fedgtv.errors import FedGTVWarning

LARGEST_DENSE = 600
ROUNDING = 1e-14  # relative to the largest degree, an eigenvalue below this cannot be told from 0
TOLERANCE = 1e-4  # on the residual over the eigenvalue, whose own error is about the square of that
MOST_RESTARTS, ITERATIONS = 20, 150
LOBPCG_ITERATIONS = 3000  # in one go: it returns its least residual, so short runs may never leave a dip
SLACK = 1e-4  # the share by which `inverse_form` may be too high once it stops
NARROW = 12  # a Laplacian whose bandwidth is below this many roots of its size has sparse factors


def algebraic_connectivity(graph: sparse.csr_array) -> float:
    """lambda2 of a symmetric weight matrix; 0 for one node, or for a graph in several pieces."""
    n = graph.shape[0]
    if n < 2 or connected_components(graph > 0, directed=False)[0] > 1:
        return 0.0
    degrees = graph.sum(axis=1)
    scale = degrees.max()
    laplacian = sparse.csr_array(sparse.diags_array(degrees) - graph) / scale
    value = linalg.eigvalsh(laplacian.toarray())[1] if n <= LARGEST_DENSE else _iterate(laplacian)
    if value is None:
        message = f"lambda2 of a cluster of {n:,} clients did not converge, so a lower bound stands in for it"
        warnings.warn(message, FedGTVWarning, stacklevel=2)
        # An unfinished estimate is too high, and would promise too much. No connected graph is below a path.
        return float(4 * graph.data[graph.data > 0].min() / n**2)
    return float(scale * value) if value > ROUNDING else 0.0


def inverse_form(graph: sparse.csr_array, vectors: Array, lambda2: float) -> float:
    """An upper bound on the trace of V' pinv(L) V for a connected graph and columns that sum to 0.

    For any X, that is 2 V'X - X'LX plus the same form of the residual V - LX, which is at most
    ||V - LX||^2 / lambda2. So conjugate gradient may stop anywhere.
    """
    degrees = graph.sum(axis=1)
    scale, n = degrees.max(), len(degrees)
    laplacian = sparse.csr_array(sparse.diags_array(degrees) - graph) / scale
    if n <= LARGEST_DENSE:
        X = np.linalg.solve(laplacian.toarray() + 1 / n, vectors)
    else:
        X = _conjugate_gradient(laplacian, vectors, lambda2 / scale)
    residual = vectors - laplacian @ X
    return max(float(np.vdot(vectors + residual, X) / scale + np.vdot(residual, residual) / lambda2), 0.0)


def _conjugate_gradient(laplacian: sparse.csr_array, vectors: Array, lambda2: float) -> Array:
    precondition = _preconditioner(laplacian)
    X, direction, residual, size = np.zeros(vectors.shape), np.zeros(vectors.shape), vectors.copy(), 1.0
    for _ in range(ITERATIONS):
        if np.vdot(residual, residual) <= SLACK * lambda2 * np.vdot(vectors, X):
            break
        scaled = precondition(residual)
        scaled -= scaled.mean(axis=0)
        size, last = float(np.vdot(residual, scaled)), size
        direction = scaled + size / last * direction
        product = laplacian @ direction
        step = size / np.vdot(direction, product)
        X += step * direction
        residual -= step * product
    return X


def _iterate(laplacian: sparse.csr_array) -> float | None:
    """LOBPCG on the vectors that sum to 0. Its tolerance is absolute, so each restart sets it anew."""
    n = laplacian.shape[0]
    settings = {"M": _preconditioner(laplacian), "Y": np.ones((n, 1)), "largest": False}
    vector, target = np.random.default_rng(0).standard_normal((n, 1)), TOLERANCE / 4
    for _ in range(MOST_RESTARTS):
        with warnings.catch_warnings(action="ignore"):  # it warns whenever it uses up its iterations
            (value,), vector = lobpcg(laplacian, vector, tol=target, maxiter=LOBPCG_ITERATIONS, **settings)
        residual, allowed = np.linalg.norm(laplacian @ vector - value * vector), TOLERANCE * value
        if residual <= max(allowed, ROUNDING):
            return float(value)
        if residual > 2 * target:
            break
        target = max(allowed, ROUNDING) / 2
    return None


def _preconditioner(laplacian: sparse.csr_array) -> Callable[[Array], Array]:
    """Chains and maps need a factorisation and can afford one. Well-mixed graphs do without."""
    n = laplacian.shape[0]
    place = np.argsort(reverse_cuthill_mckee(laplacian, symmetric_mode=True))
    rows, columns = laplacian.nonzero()
    if np.abs(place[rows] - place[columns]).max() > NARROW * np.sqrt(n):
        degrees = laplacian.diagonal()[:, None]
        return lambda vectors: vectors / degrees
    shifted = sparse.csc_array(laplacian + 100 * ROUNDING * sparse.eye_array(n))
    return splu(shifted, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}).solve
