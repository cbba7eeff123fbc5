"""Quantile regression in plain NumPy.

python -m clients.quantile_regression
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

import fedgtv
from fedgtv.arrays import Array
from fedgtv.datasets import clustered_regression


@dataclass
class QuantileRegression:
    """The pinball loss, with its kink rounded off over `width` so that gradient steps do not stall there.

    The last parameter is the intercept. Every method also works on a leading axis of clients.
    """

    quantile: float = 0.9
    width: float = 0.05

    task = "regression"
    convex = True

    def initial(self, n_features: int, n_classes: int) -> Array:
        return np.zeros(n_features + 1)

    def predict(self, w: Array, X: Array) -> Array:
        return np.matvec(X, w[..., :-1]) + w[..., -1:]

    def loss(self, w: Array, X: Array, y: Array) -> Array:
        shortfall = y - self.predict(w, X)
        return np.mean(
            self.quantile * shortfall + self.width * np.logaddexp(0, -shortfall / self.width), axis=-1
        )

    def gradient(self, w: Array, X: Array, y: Array) -> Array:
        slopes = (expit((self.predict(w, X) - y) / self.width) - self.quantile) / y.shape[-1]
        return np.concatenate([np.vecmat(slopes, X), slopes.sum(axis=-1, keepdims=True)], axis=-1)

    batched_loss, batched_gradient = loss, gradient


def main(n_clients: int = 60) -> float:
    """The share of test rows below their predicted 0.9 quantile."""
    data = clustered_regression(n_clients, n_clusters=2, n_features=5, n_rows=30, noise=0.5, n_test=100)
    fedgtv.check_model(QuantileRegression(), data)
    run = fedgtv.simulate(data, model=QuantileRegression(), graph="knn", alpha=1.0, tol=1e-4)
    assert data.test is not None
    tests = {client: data.test.of(position) for position, client in enumerate(data.client_ids)}
    return float(np.mean([y <= run.predict(client, X) for client, (X, y) in tests.items()]))


if __name__ == "__main__":
    print(f"{main():.1%} of the test rows lie below the predicted 0.9 quantile")
