"""Small random problems, and their solutions by means that share no code with the package."""

import re
from dataclasses import dataclass

import numpy as np

import fedgtv


@dataclass
class Problem:
    Xs: list
    ys: list
    A: np.ndarray

    @property
    def data(self):
        return fedgtv.FederatedData.from_arrays(self.Xs, self.ys)

    def run(self, **options):
        defaults = {"model": fedgtv.models.Linear(intercept=False), "n_clusters": None, "tol": 1e-10}
        return fedgtv.simulate(self.data, **{"graph": self.A, **defaults, **options})


def ragged_problem(seed=0, n=8, d=3, classes=0, most_rows=8):
    """Clients of 1 to `most_rows` rows on a connected graph with random weights."""
    random = np.random.default_rng(seed)
    Xs = [random.normal(size=(rows, d)) for rows in [most_rows, *random.integers(1, most_rows + 1, n - 1)]]
    ys = [X @ random.normal(size=d) + 0.3 * random.normal(size=len(X)) for X in Xs]
    if classes:
        ys = [random.integers(classes, size=len(X)) for X in Xs]
        ys[0][:classes] = np.arange(classes)
    linked = (random.random((n, n)) < 0.3) | np.eye(n, k=1, dtype=bool)
    upper = np.triu(linked * random.uniform(0.3, 2, (n, n)), 1)
    return Problem(Xs, ys, upper + upper.T)


def dense_solution(problem, alpha, weights=None, ridge=0.0, intercept=False, metric=None, rescale=False):
    """The normal equations of least squares with the squared penalty. `rescale` suits uneven ones."""
    Xs = [np.column_stack([X, np.ones(len(X))]) if intercept else X for X in problem.Xs]
    n, d = len(Xs), Xs[0].shape[1]
    system = alpha * np.kron(np.diag(problem.A.sum(axis=1)) - problem.A, _matrix(metric, d))
    right = np.zeros((n, d))
    shrinkage = ridge * np.diag([1.0] * (d - 1) + [not intercept])
    for i, (X, y) in enumerate(zip(Xs, problem.ys, strict=True)):
        if len(y):
            weight = 1.0 if weights is None else weights[i]
            system[i * d : (i + 1) * d, i * d : (i + 1) * d] += weight * (X.T @ X / len(y) + shrinkage)
            right[i] = weight * X.T @ y / len(y)
    if rescale:
        scales = 1 / np.sqrt(system.diagonal())
        return (scales * np.linalg.solve(system * np.outer(scales, scales), scales * right.ravel())).reshape(
            n, d
        )
    return np.linalg.lstsq(system, right.ravel())[0].reshape(n, d)


def cvxpy_solution(problem, alpha, loss, penalty, ridge=0.0, classes=1, weights=None, metric=None):
    import cvxpy as cp

    n, d = len(problem.Xs), problem.Xs[0].shape[1]
    W = cp.Variable((n, d * classes))
    weights = np.ones(n) if weights is None else weights
    values, vectors = np.linalg.eigh(_matrix(metric, d * classes))
    root = vectors * np.sqrt(values) @ vectors.T
    objective = ridge * cp.sum_squares(cp.multiply(np.sqrt(weights)[:, None], W))
    for i, (X, y) in enumerate(zip(problem.Xs, problem.ys, strict=True)):
        Z = X @ cp.reshape(W[i], (d, classes), order="C")
        signs = (2.0 * y - 1)[:, None] if classes == 1 else 2 * np.eye(classes)[y] - 1
        if loss == "linear":
            total = cp.sum_squares(Z[:, 0] - y)
        elif loss == "logistic":
            total = cp.sum(cp.logistic(-cp.multiply(signs, Z)))
        elif loss == "svm":
            total = cp.sum_squares(cp.pos(1 - cp.multiply(signs, Z)))
        else:
            total = cp.sum(cp.log_sum_exp(Z, axis=1)) - cp.sum(cp.multiply(signs > 0, Z))
        objective += weights[i] * total / len(y)
    phi = {"squared": cp.sum_squares, "l2": cp.norm2, "l1": cp.norm1}[penalty]
    for i, j in zip(*np.nonzero(np.triu(problem.A)), strict=True):
        objective += alpha * problem.A[i, j] * phi(root @ (W[i] - W[j]))
    cp.Problem(cp.Minimize(objective)).solve(cp.SCS, eps=1e-9)
    return W.value


def _matrix(metric, size):
    return np.eye(size) if metric is None else np.diag(metric) if np.ndim(metric) == 1 else metric


class LeastSquares:
    """A hand-written NumPy model."""

    def loss(self, w, X, y):
        return np.mean((X @ w - y) ** 2)

    def gradient(self, w, X, y):
        return 2 * X.T @ (X @ w - y) / len(y)

    def predict(self, w, X):
        return X @ w


def label(value):
    """A test id without memory addresses, which differ between pytest's workers."""
    return re.sub(r" at 0x\w+", "", str(value))
