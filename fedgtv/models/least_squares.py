"""Batched solves with B'B + diag(d), accurate whatever the columns' units.

B is (clients, rows, features), and d is (clients, features) or (clients, 1). The cost follows the smaller of
rows and features. A client takes a quick route through a Gram matrix if that is well conditioned, and
otherwise an orthogonal factorisation. A singular system gets its minimum-norm solution.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedgtv.arrays import Array
from fedgtv.models.blocks import multiply

Solve = Callable[[Array], Array]
"""From right-hand sides to solutions, both (clients, features, outputs)."""

EPSILON = np.finfo(float).eps
JITTER = 16 * EPSILON  # keeps a singular Gram matrix invertible, so that its condition can be read
GRAM_ROUNDING = 1e-13  # beside the largest eigenvalue of a scaled Gram matrix, a smaller one is rounding
WORST_CONDITION = 1e7  # the quick routes lose about this factor in accuracy


@dataclass(frozen=True)
class Design:
    """B = diag(roots) X diag(columns), in its factors, so that a solver need not keep a copy of the rows."""

    X: Array
    roots: Array
    columns: Array | None = None

    def __getitem__(self, some: Array | slice) -> "Design":
        return Design(self.X[some], self.roots[some], self.columns)

    def dense(self) -> Array:
        B = self.X * self.roots[:, :, None]
        return B if self.columns is None else B * self.columns


def gram_solver(B: Design, diagonal: Array) -> Solve:
    """R -> (B'B + diag(diagonal))^+ R. A diagonal is all zero, or positive but for its last entry."""
    if B.X.shape[1] >= B.X.shape[2]:
        return _in_feature_space(B.dense(), diagonal)
    return _by_case(
        np.asarray(diagonal.any(axis=1)),
        lambda some: with_lifted_last(diagonal[some], lambda lifted: _in_row_space(B[some], lifted)),
        lambda some: _pseudo_inverse(B[some].dense()),
    )


def symmetric_solver(gram: Array) -> Solve:
    """R -> gram^+ R, where only the (clients, features, features) Gram matrices themselves are known."""
    inverse, inflation = _invert(gram.copy())

    def stable(some: Array | slice) -> Solve:
        norms = np.sqrt(np.einsum("bii->bi", gram[some]))[:, None, :]
        scales = 1 / np.where(norms > 0, norms, 1)
        values, vectors = np.linalg.eigh(scales.transpose(0, 2, 1) * gram[some] * scales)
        values *= values > GRAM_ROUNDING * values[:, -1:]
        return _pseudo_inverse(np.sqrt(values)[:, :, None] * vectors.transpose(0, 2, 1) * norms)

    return _by_case(inflation <= WORST_CONDITION, lambda some: _product(inverse[some]), stable)


def with_lifted_last(diagonal: Array, solver_for: Callable[[Array], Solve]) -> Solve:
    """Raise a last entry that is far below all others, such as a free intercept's, and undo that exactly."""
    least = diagonal[:, :-1].min(axis=1) if diagonal.shape[1] > 1 else diagonal[:, 0]
    if (2 * diagonal[:, -1] >= least).all():
        return solver_for(diagonal)
    lift = (least - diagonal[:, -1]).clip(0)
    last = np.zeros(diagonal.shape)
    last[:, -1] = 1
    solve = solver_for(diagonal + lift[:, None] * last)
    column = solve(last[:, :, None])
    gain = (lift / np.maximum(1 - lift * column[:, -1, 0], EPSILON))[:, None, None] * column

    def sherman_morrison(R: Array) -> Array:
        Z = solve(R)
        return Z + gain * Z[:, -1:]

    return sherman_morrison


def invert_kernel(kernel: Array) -> tuple[Array, Array]:
    """(K + I)^-1, overwriting K, and for which clients Woodbury's identity is accurate with it."""
    size = np.einsum("bii->b", kernel)
    np.einsum("bii->bi", kernel)[:] += 1
    inverse, inflation = _invert(kernel)
    # The identity subtracts two terms that are about `size` times larger than their difference.
    return inverse, inflation * size <= WORST_CONDITION


def _invert(gram: Array) -> tuple[Array, Array]:
    """The inverse, and the largest variance inflation factor: the condition once columns are scaled alike."""
    diagonal = np.einsum("bii->bi", gram)
    scales = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1))
    gram *= scales[:, :, None]
    gram *= scales[:, None, :]
    diagonal += JITTER
    inverse = np.linalg.inv(gram)
    inflation = np.abs(np.einsum("bii->bi", inverse)).max(axis=1, initial=0)
    inverse *= scales[:, :, None]
    inverse *= scales[:, None, :]
    return inverse, inflation


def _in_feature_space(B: Array, diagonal: Array) -> Solve:
    gram = B.transpose(0, 2, 1) @ B
    np.einsum("bii->bi", gram)[:] += diagonal
    inverse, inflation = _invert(gram)

    def stable(some: Array | slice) -> Solve:
        roots = np.sqrt(diagonal[some])[:, :, None] * np.eye(B.shape[2])
        return _pseudo_inverse(np.concatenate([B[some], roots], axis=1))

    return _by_case(inflation <= WORST_CONDITION, lambda some: _product(inverse[some]), stable)


def _in_row_space(B: Design, diagonal: Array) -> Solve:
    """With C = B D^-1/2, the inverse is D^-1/2 (C'C + I)^-1 D^-1/2."""
    C = B.dense()
    C /= np.sqrt(diagonal)[:, None, :]
    inverse, accurate = invert_kernel(C @ C.transpose(0, 2, 1))

    def stable(some: Array | slice) -> Solve:
        scales, solve = 1 / np.sqrt(diagonal[some])[:, :, None], _split(C[some])
        return lambda R: scales * solve(scales * R)

    return _by_case(accurate, lambda some: _woodbury(B[some], diagonal[some], inverse[some]), stable)


def _woodbury(B: Design, diagonal: Array, inverse: Array) -> Solve:
    """(B'B + D)^-1 = D^-1 (I - B' inverse B D^-1), where `inverse` is that of B D^-1 B' + I."""
    X, columns, diagonal = B.X, None if B.columns is None else B.columns[:, None], diagonal[:, :, None]
    inverse *= B.roots[:, :, None]
    inverse *= B.roots[:, None, :]

    def solve(R: Array) -> Array:
        V = R / diagonal
        if columns is not None:
            V *= columns
        Z = multiply(X.transpose(0, 2, 1), multiply(inverse, multiply(X, V)))
        if columns is not None:
            Z *= columns
        np.subtract(R, Z, out=Z)
        Z /= diagonal
        return Z

    return solve


def _split(C: Array) -> Solve:
    """(C'C + I)^-1, as a small system in an orthonormal basis of C's rows and the identity beside it."""
    Q = _orthonormal(C.transpose(0, 2, 1))
    Qt, inside = Q.transpose(0, 2, 1), _in_feature_space(C @ Q, np.ones((len(C), 1)))

    def solve(R: Array) -> Array:
        along = multiply(Qt, R)
        beside = R - multiply(Q, along)
        # Rounding leaves some of `beside` in the rows' span, where C would magnify it.
        return beside + multiply(Q, inside(along) - multiply(Qt, beside))

    return solve


def _pseudo_inverse(A: Array) -> Solve:
    """(A'A)^+ as F F'. The rank is judged with all columns scaled alike, so that units cannot hide one."""
    norms = np.sqrt(np.einsum("bij,bij->bj", A, A))
    norms[norms == 0] = 1
    _, values, Vt = np.linalg.svd(A / norms[:, None, :], full_matrices=False)
    kept = values > max(A.shape[1:]) * EPSILON * values[:, :1]
    V = Vt.transpose(0, 2, 1) * kept[:, None, :]
    F = V / norms[:, :, None] / np.where(kept, values, 1)[:, None, :]
    if (singular := kept.sum(axis=1) < A.shape[2]).any():
        Q = _orthonormal(V[singular] * norms[singular, :, None]) * kept[singular, None, :]
        F[singular] = Q @ (Q.transpose(0, 2, 1) @ F[singular])
    return lambda R: multiply(F, multiply(F.transpose(0, 2, 1), R))


def _orthonormal(A: Array) -> Array:
    """The Q of A = QR. With its largest rows first, Householder's method keeps the small rows' digits."""
    order = np.argsort(-np.abs(A).max(axis=2, initial=0), axis=1)[:, :, None]
    Q = np.empty(A.shape)
    np.put_along_axis(Q, order, np.linalg.qr(np.take_along_axis(A, order, axis=1))[0], axis=1)
    return Q


def _product(matrices: Array) -> Solve:
    return lambda R: multiply(matrices, R)


def _by_case(
    marked: Array, if_marked: Callable[[Array | slice], Solve], otherwise: Callable[[Array | slice], Solve]
) -> Solve:
    """Join a solver for the marked clients and one for the rest."""
    if marked.all() or not marked.any():
        return (if_marked if marked.all() else otherwise)(slice(None))
    first, second = if_marked(marked), otherwise(~marked)

    def solve(R: Array) -> Array:
        Z = np.empty(R.shape)
        Z[marked], Z[~marked] = first(R[marked]), second(R[~marked])
        return Z

    return solve
