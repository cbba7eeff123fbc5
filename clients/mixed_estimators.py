"""A federation in which clients run different scikit-learn models, coupled through their predictions.

python -m clients.mixed_estimators
"""

from sklearn.base import BaseEstimator
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

import fedgtv
from fedgtv.datasets import clustered_regression
from fedgtv.models import Sklearn
from fedgtv.results.run import Run

ESTIMATORS = [
    Ridge(),
    DecisionTreeRegressor(max_depth=6),
    make_pipeline(StandardScaler(), SVR()),
    KNeighborsRegressor(n_neighbors=3),
]


def estimator_of(client_id: int) -> BaseEstimator:
    return ESTIMATORS[client_id % len(ESTIMATORS)]


model = Sklearn(estimator_of, shared=300)


def main(n_clients: int = 40, rounds: int = 10) -> Run:
    data = clustered_regression(n_clients, n_clusters=2, n_features=3, n_rows=12, noise=0.2)
    return fedgtv.simulate(data, model=model, graph="knn", alpha=1.0, max_rounds=rounds, baselines=["local"])


if __name__ == "__main__":
    for method, figures in main().summary["methods"].items():
        print(f"{method}: test MSE {figures['score']:.3f}")
