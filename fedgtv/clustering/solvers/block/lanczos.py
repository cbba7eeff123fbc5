"""Block Lanczos in single precision, with full reorthogonalisation and no restarts."""

from dataclasses import dataclass

import numpy as np

from fedgtv.clustering.solvers.block.products import LANE, Products
from fedgtv.clustering.solvers.block.ritz import allowed_residual, orthonormalize

SINGLE_DOWN_TO = 2e-6
MAX_VECTORS = 1600
MAX_BASIS_BYTES = 2**30
DENSE_SPEEDUP = 12  # of a dense product over a sparse one, for each weight


@dataclass(frozen=True)
class Guess:
    vectors: np.ndarray  # (n, width), the best first
    lowest: float  # an estimate from below of the lowest eigenvalue
    complete: bool  # whether the wanted vectors converged, with no sign of any missed


def search(
    products: Products, excluded: np.ndarray, wanted: int, width: int, tol: float, rng: np.random.Generator
) -> Guess:
    n, first = excluded.shape
    most = min(MAX_VECTORS, 8 * products.weights_per_row, MAX_BASIS_BYTES / (4 * n), (n - first) / 2)
    most = max(width, LANE * int(most / LANE))
    basis = np.empty((first + most, n), dtype=np.float32)  # in rows, so that unused ones take no memory
    basis[:first] = excluded.T
    T = np.zeros((most + LANE, most + LANE))  # the lower triangle of the basis' Rayleigh quotient
    block, _ = _orthogonal_block(rng.random((n, LANE), dtype=np.float32) - 0.5, basis[:first], basis[:first])
    step_work = LANE * n * products.weights_per_row / (1 if products.is_sparse else DENSE_SPEEDUP)
    unchecked_work = 0.0
    for size in range(LANE, most + 1, LANE):
        new, end = slice(size - LANE, size), first + size
        basis[end - LANE : end] = block.T
        product = products.multiply(block)
        T[new, new] = block.T @ product
        product -= basis[:first].T @ (basis[:first] @ product)
        block, coupling = _orthogonal_block(product, basis[max(first, end - 2 * LANE) : end], basis[:end])
        T[size : size + LANE, new] = coupling
        unchecked_work += step_work + 4 * n * size
        if size < most and (size < width or unchecked_work < size**3):  # a check costs about size^3
            continue
        unchecked_work = 0.0
        values, rotation = (part[..., ::-1] for part in np.linalg.eigh(T[:size, :size]))
        residuals = np.linalg.norm(coupling @ rotation[new], axis=0)
        allowed = max(SINGLE_DOWN_TO, 0.9 * allowed_residual(values[:wanted], tol))
        if converged := residuals[:wanted].max() <= allowed:
            break
    vectors = basis[first:end].T @ rotation[:, :width].astype(np.float32)
    complete = bool(converged) and not _may_miss_copies(values[:wanted], allowed)
    if not complete:  # give the filter some of every direction, even those this Krylov space lacks
        vectors += (rng.random(vectors.shape, dtype=np.float32) - 0.5) / np.sqrt(n)
    margin = residuals[-1] + 0.01 * (values[width - 1] - values[-1])
    return Guess(vectors, max(-1.0, values[-1] - margin), complete)


def _orthogonal_block(X: np.ndarray, recent: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """QR of the part of X outside `basis`, of which only the rows `recent` hold more than rounding."""
    X, first = orthonormalize(X - recent.T @ (recent @ X))
    X, second = orthonormalize(X - basis.T @ (basis @ X))
    return X, second @ first


def _may_miss_copies(values: np.ndarray, accuracy: float) -> bool:
    """A block of LANE vectors finds at most LANE copies of an eigenvalue: finding that many is suspicious."""
    return len(values) > LANE and bool((values[: 1 - LANE] - values[LANE - 1 :] < 4 * accuracy).any())
