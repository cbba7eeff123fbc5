"""Block Lanczos in single precision, with partial reorthogonalisation and no restarts."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from fedgtv.clustering.solvers.block.products import LANE, Products, one_blas_thread
from fedgtv.clustering.solvers.block.ritz import allowed_residual, orthonormalize

SINGLE_DOWN_TO = 2e-6
MAX_VECTORS = 2000
MAX_BASIS_BYTES = 2**30


@dataclass(frozen=True)
class Guess:
    vectors: np.ndarray  # (n, width), the best first
    lowest: float  # an estimate from below of the lowest eigenvalue
    complete: bool  # whether the wanted vectors converged, with no sign of any missed


class Basis:
    """Rows that are orthonormal to within `drift`, and orthogonal to the columns of `excluded`.

    The recurrence keeps them so by itself for a while. A few random sums of the rows show when it stops,
    so that only then is the whole basis read.
    """

    def __init__(
        self, products: Products, excluded: np.ndarray, most: int, drift: float, rng: np.random.Generator
    ) -> None:
        self.products, self.drift, self.rng = products, drift, rng
        self.excluded = excluded.T.astype(np.float32)
        self.rows = np.empty((most, len(excluded)), dtype=np.float32)  # unused rows take no memory
        self.sums = np.zeros((LANE, len(excluded)), dtype=np.float32)
        self.size, self.drifted = 0, False

    def append(self, block: np.ndarray) -> None:
        self.rows[self.size : self.size + LANE] = block.T
        self.size += LANE
        self.sums += self.rng.standard_normal((LANE, LANE), dtype=np.float32) @ block.T

    def beyond(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """QR of the part of X outside the basis, for X = M times the last block."""
        recent = np.vstack([self.excluded, self.rows[max(0, self.size - 2 * LANE) : self.size]])
        X, first = orthonormalize(X - recent.T @ (recent @ X))
        # The next block is made from two, so both must be cleaned.
        follows = self.drifted
        self.drifted = not follows and float(np.linalg.norm(self.sums @ X)) > self.drift * LANE
        X = X - recent.T @ (recent @ X)
        if follows or self.drifted:
            X -= self.products.within(self.rows[: self.size], X)
        X, second = orthonormalize(X)
        return X, second @ first


def search(
    products: Products, excluded: np.ndarray, wanted: int, width: int, tol: float, rng: np.random.Generator
) -> Guess:
    n, n_excluded = excluded.shape
    # Past several vectors for each weight in a row, keeping them costs more than the products saved.
    most = min(MAX_VECTORS, 12 * products.weights_per_row, MAX_BASIS_BYTES / (4 * n), (n - n_excluded) / 2)
    most = max(width, LANE * int(most / LANE))
    basis = Basis(products, excluded, most, 0.3 * tol, rng)
    T = np.zeros((most + LANE, most + LANE), dtype=np.float32)  # the lower triangle of basis M basis'
    block, _ = basis.beyond(rng.random((n, LANE), dtype=np.float32) - 0.5)
    next_check = width
    for size in range(LANE, most + 1, LANE):
        new = slice(size - LANE, size)
        basis.append(block)
        product = products.multiply(block)
        T[new, new] = block.T @ product
        block, coupling = basis.beyond(product)
        T[size : size + LANE, new] = coupling
        if size < min(next_check, most):
            continue
        with one_blas_thread():  # SciPy has its own BLAS, whose idle threads would spin against NumPy's
            values, rotation = (part[..., ::-1] for part in linalg.eigh(T[:size, :size], driver="evd"))
        residuals = np.linalg.norm(coupling @ rotation[new], axis=0)
        worst, distinct = residuals[:wanted].max(), _residual_that_excludes_copies(values[:wanted])
        allowed = max(SINGLE_DOWN_TO, min(0.9 * allowed_residual(values[:wanted], tol), distinct))
        if worst <= allowed:
            break
        price_of_a_check = size**3 / (n * products.weights_per_row)  # roughly, in steps
        steps = min(size / LANE, price_of_a_check, _likely_steps(values, wanted, worst / allowed))
        next_check = size + LANE * int(steps)
    vectors = basis.rows[:size].T @ rotation[:, :width]
    suspect = max(worst, allowed) > distinct
    if suspect:  # give the filter some of every direction, even those this Krylov space lacks
        vectors += (rng.random(vectors.shape, dtype=np.float32) - 0.5) / np.sqrt(n)
    complete = bool(worst <= allowed) and not suspect
    margin = residuals[-1] + 0.01 * (values[width - 1] - values[-1])
    return Guess(vectors, max(-1.0, float(values[-1] - margin)), complete)


def _likely_steps(values: np.ndarray, wanted: int, reduction: float) -> float:
    """A guess at the steps that shrink the residuals so much."""
    beyond = values[min(wanted + LANE, len(values)) - 1]
    rate = np.arccosh(1 + 2 * float(values[wanted - 1] - beyond + 1e-9) / float(beyond - values[-1] + 1e-9))
    return np.log(reduction) / rate


def _residual_that_excludes_copies(values: np.ndarray) -> float:
    """A block finds at most LANE copies of an eigenvalue, so any LANE values in a row must be told apart."""
    return float((values[: 1 - LANE] - values[LANE - 1 :]).min()) / 4 if len(values) > LANE else np.inf
