"""The best approximate eigenpairs within a subspace, and when they are good enough."""

from dataclasses import dataclass

import numpy as np

from fedgtv.clustering.solvers.block.products import Products

DEFAULT_TOL = 1e-4
SMALL_COST = 0.005  # for one vector
SMALLEST_RESIDUAL = 1e-13
WELL_CONDITIONED = 20  # so that one orthonormalisation is accurate


@dataclass(frozen=True)
class Ritz:
    values: np.ndarray  # (b,), falling
    vectors: np.ndarray  # (n, b), orthonormal
    product: np.ndarray  # M times the vectors
    residuals: np.ndarray  # (b,)

    def excess(self, wanted: int, tol: float) -> np.ndarray:
        """The leading residuals, as multiples of what is allowed."""
        return self.residuals[:wanted] / allowed_residual(self.values[:wanted], tol)


def allowed_residual(values: np.ndarray, tol: float) -> float:
    """`tol`, or less where the cost is so near 0 that such a residual would be a large part of it."""
    return max(SMALLEST_RESIDUAL, tol * float(np.clip((1 - values.mean()) / SMALL_COST, 1e-4, 1)))


def rayleigh_ritz(products: Products, excluded: np.ndarray, X: np.ndarray) -> Ritz:
    """On the part of X's span that is orthogonal to `excluded`, in the precision of X."""
    excluded = excluded.astype(X.dtype)
    for _ in range(3):
        X, R = orthonormalize(X - excluded @ (excluded.T @ X))
        if np.linalg.cond(R / (np.abs(R).max(axis=0) + np.finfo(R.dtype).tiny)) < WELL_CONDITIONED:
            break
    MX = products.multiply(X)
    values, rotation = np.linalg.eigh(-(X.T @ MX))
    X, MX = X @ rotation, MX @ rotation
    errors = X * values
    errors += MX
    errors -= excluded @ (excluded.T @ MX)
    return Ritz(-values.astype(float), X, MX, np.sqrt(np.einsum("ij,ij->j", errors, errors)))


def confirm(products: Products, excluded: np.ndarray, X: np.ndarray, wanted: int) -> Ritz:
    """The leading vectors alone, in double precision."""
    return rayleigh_ritz(products, excluded, X[:, :wanted].astype(np.float64))


def orthonormalize(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """X = QR by Cholesky, which is all matrix products. Apply it twice for full accuracy."""
    precise = X.astype(np.float64, copy=False)
    gram = precise.T @ precise
    try:
        R = np.linalg.cholesky(gram, upper=True)
    except np.linalg.LinAlgError:
        return np.linalg.qr(X)
    if (R.diagonal() ** 2 < 100 * np.finfo(X.dtype).eps * gram.diagonal()).any():
        return np.linalg.qr(X)
    return X @ np.linalg.inv(R).astype(X.dtype), R
