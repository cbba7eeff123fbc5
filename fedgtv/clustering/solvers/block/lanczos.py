"""Block Lanczos in single precision, with full reorthogonalisation and no restarts."""

from dataclasses import dataclass

import numpy as np

from fedgtv.clustering.solvers.block.products import LANE, Products
from fedgtv.clustering.solvers.block.ritz import allowed_residual, orthonormalize

SINGLE_DOWN_TO = 2e-6
MAX_VECTORS = 1600
MAX_BASIS_BYTES = 2**30


@dataclass(frozen=True)
class Guess:
    vectors: np.ndarray  # (n, width), the best first
    lowest: float  # an estimate from below of the lowest eigenvalue
    complete: bool  # whether the wanted vectors converged, with no sign of any missed


def search(
    products: Products, excluded: np.ndarray, wanted: int, width: int, tol: float, rng: np.random.Generator
) -> Guess:
    n, first = excluded.shape
    # Past about as many vectors as a row has weights, orthogonalising costs more than the products.
    most = min(MAX_VECTORS, 1.5 * products.weights_per_row, MAX_BASIS_BYTES / (4 * n), (n - first) / 2)
    most = max(width, LANE * int(most / LANE))
    basis = np.empty((first + most, n), dtype=np.float32)  # in rows, so that unused ones take no memory
    basis[:first] = excluded.T
    T = np.zeros((most + LANE, most + LANE))  # the lower triangle of the basis' Rayleigh quotient
    start = rng.random((n, LANE), dtype=np.float32) - 0.5
    block, _ = _orthogonal_block(products, start, basis[:first], basis[:first])
    next_check = width
    for size in range(LANE, most + 1, LANE):
        new, end = slice(size - LANE, size), first + size
        basis[end - LANE : end] = block.T
        product = products.multiply(block)
        T[new, new] = block.T @ product
        product -= basis[:first].T @ (basis[:first] @ product)
        recent = basis[max(first, end - 2 * LANE) : end]
        block, coupling = _orthogonal_block(products, product, recent, basis[:end])
        T[size : size + LANE, new] = coupling
        if size < min(next_check, most):
            continue
        values, rotation = (part[..., ::-1] for part in np.linalg.eigh(T[:size, :size]))
        residuals = np.linalg.norm(coupling @ rotation[new], axis=0)
        allowed = max(SINGLE_DOWN_TO, 0.9 * allowed_residual(values[:wanted], tol))
        worst = residuals[:wanted].max()
        if worst <= allowed:
            break
        next_check = size + LANE * int(min(size / LANE, _fewest_steps(values, wanted, worst / allowed)))
    vectors = basis[first:end].T @ rotation[:, :width].astype(np.float32)
    suspect = _may_miss_copies(values[:wanted], max(worst, allowed))
    if suspect:  # give the filter some of every direction, even those this Krylov space lacks
        vectors += (rng.random(vectors.shape, dtype=np.float32) - 0.5) / np.sqrt(n)
    complete = bool(worst <= allowed) and not suspect
    margin = residuals[-1] + 0.01 * (values[width - 1] - values[-1])
    return Guess(vectors, max(-1.0, values[-1] - margin), complete)


def _fewest_steps(values: np.ndarray, wanted: int, reduction: float) -> float:
    """An optimistic guess at the steps that shrink the residuals so much, as checking each step is dear."""
    beyond = values[min(wanted + LANE, len(values)) - 1]
    rate = np.arccosh(1 + 2 * (values[wanted - 1] - beyond + 1e-9) / (beyond - values[-1] + 1e-9))
    return 0.6 * np.log(reduction) / rate


def _orthogonal_block(
    products: Products, X: np.ndarray, recent: np.ndarray, basis: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """QR of the part of X outside `basis`, of which only the rows `recent` hold more than rounding."""
    X, first = orthonormalize(X - recent.T @ (recent @ X))
    X, second = orthonormalize(X - products.within(basis, X))
    return X, second @ first


def _may_miss_copies(values: np.ndarray, accuracy: float) -> bool:
    """A block of LANE vectors finds at most LANE copies of an eigenvalue: finding that many is suspicious."""
    return len(values) > LANE and bool((values[: 1 - LANE] - values[LANE - 1 :] < 4 * accuracy).any())
