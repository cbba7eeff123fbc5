"""Three kinds of local model. The scenario picks one as "model:Huber", "model:network" or "model:trees"."""

from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from fedgtv.models import Sklearn, Torch


class Huber:
    """Linear regression with the pseudo-Huber loss, which outliers sway less than they do squares."""

    task = "regression"
    convex = True

    def predict(self, w: np.ndarray, X: np.ndarray) -> np.ndarray:
        return X @ w

    def loss(self, w: np.ndarray, X: np.ndarray, y: np.ndarray) -> float:
        """The mean over one client's rows."""
        return float(np.mean(np.hypot(1, X @ w - y) - 1))

    def gradient(self, w: np.ndarray, X: np.ndarray, y: np.ndarray) -> np.ndarray:
        residuals = X @ w - y
        return X.T @ (residuals / np.hypot(1, residuals)) / len(y)


def make_network() -> Any:
    from torch import nn  # here, so that a node with another model does not wait for PyTorch to load

    return nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1))  # 5 is the data's n_features


network = Torch(make_network, loss="mse")
trees = Sklearn(DecisionTreeRegressor(max_depth=4))
