"""Clients of similar size stacked into padded blocks, and regularised least-squares solves on them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedgtv.arrays import Array
from fedgtv.data.rows import Rows

SIZE_RATIO = 1.5  # no client is padded to more than this many times its rows
NEGLIGIBLE = 1e-12  # relative to a matrix's scale, an eigenvalue below this counts as zero


@dataclass(frozen=True)
class Block:
    """X: (clients, rows, features), zero where padded. y, and share (1 / count or 0): (clients, rows)."""

    clients: Array | slice
    X: Array
    y: Array
    share: Array

    def forward(self, W: Array) -> Array:
        """X W for W of shape (clients, features, outputs)."""
        return multiply(self.X, W)

    def backward(self, Z: Array) -> Array:
        return multiply(self.X.transpose(0, 2, 1), Z)


def multiply(A: Array, B: Array) -> Array:
    """Batched A @ B. On small matrix-vector products einsum beats a BLAS call per client."""
    if B.shape[2] == 1 and A.shape[1] * A.shape[2] <= 64:
        return np.einsum("bij,bj->bi", A, B[:, :, 0])[:, :, None]
    return A @ B


def stack(rows: Rows, intercept: bool) -> list[Block]:
    X = rows.X.reshape(len(rows.y), int(np.prod(rows.X.shape[1:]))).astype(float, copy=False)
    if intercept:
        X = np.column_stack([X, np.ones(len(X))])
    n, most = rows.n_clients, int(rows.counts.max(initial=0))
    if np.all(rows.counts == most):
        share = np.broadcast_to(1 / max(most, 1), (n, most))
        return [Block(slice(None), X.reshape(n, most, X.shape[1]), rows.y.reshape(n, most), share)]
    size_class = np.floor(np.log(np.maximum(rows.counts, 0.5)) / np.log(SIZE_RATIO))
    return [_padded(X, rows, np.flatnonzero(size_class == size)) for size in np.unique(size_class)]


def _padded(X: Array, rows: Rows, clients: Array) -> Block:
    counts = rows.counts[clients, None]
    real = np.arange(counts.max()) < counts
    source = rows.indices_of(clients)
    features, y = np.zeros((*real.shape, X.shape[1])), np.zeros(real.shape, rows.y.dtype)
    features[real], y[real] = X[source], rows.y[source]
    return Block(clients, features, y, real / np.maximum(counts, 1))


def gram_solver(
    X: Array, row_weights: Array, shift: Array, last_relief: Array | None
) -> Callable[[Array], Array]:
    """R -> (X' diag(row_weights) X + shift I - last_relief e e')^+ R per client, e being the last feature.

    The cost follows the smaller of rows and features. A singular system gets its minimum-norm solution.
    """
    B = X * np.sqrt(row_weights)[:, :, None]
    _, n_rows, n_features = B.shape
    if n_rows >= n_features:
        gram = B.transpose(0, 2, 1) @ B
        if last_relief is not None:
            gram[:, -1, -1] -= last_relief
        inverse, _ = _shifted_inverse(gram, shift)
        return lambda R: multiply(inverse, R)
    solve = _woodbury(B, shift)
    if last_relief is None:
        return solve
    last = np.zeros((len(B), n_features, 1))
    last[:, -1] = 1
    column = solve(last)
    gain = (last_relief / (1 - last_relief * column[:, -1, 0]))[:, None, None] * column

    def sherman_morrison(R: Array) -> Array:
        Z = solve(R)
        return Z + gain * Z[:, -1:]

    return sherman_morrison


def _woodbury(B: Array, shift: Array) -> Callable[[Array], Array]:
    """(B'B + s)^-1 = (I - B'(BB' + s)^-1 B) / s, and B'(BB')^+2 B where s is negligible."""
    Bt = B.transpose(0, 2, 1)
    inverse, singular = _shifted_inverse(B @ Bt, shift)
    inverse[singular] = inverse[singular] @ inverse[singular]
    scale = np.where(singular, 0, 1 / np.where(singular, 1, shift))[:, None, None]
    inverse *= np.where(singular[:, None, None], 1, -scale)

    def solve(R: Array) -> Array:
        Z = multiply(Bt, multiply(inverse, multiply(B, R)))
        Z += scale * R
        return Z

    return solve


def _shifted_inverse(gram: Array, shift: Array) -> tuple[Array, Array]:
    """Invert gram + shift I, overwriting gram; also say where the shift was negligible."""
    diagonal = np.einsum("bii->bi", gram)
    singular = shift <= NEGLIGIBLE * diagonal.max(axis=1, initial=0)
    diagonal += shift[:, None]
    if not singular.any():
        return np.linalg.inv(gram), singular
    gram[~singular] = np.linalg.inv(gram[~singular])
    gram[singular] = np.linalg.pinv(gram[singular], rtol=NEGLIGIBLE, hermitian=True)
    return gram, singular
