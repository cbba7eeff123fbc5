"""Fair spectral clustering as a scikit-learn estimator."""

import warnings
from typing import Any, Self

import networkx as nx
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClusterMixin

from fedgtv.clustering.affinity import Affinity, as_affinity, feature_rows, neighbor_affinity, rbf_affinity
from fedgtv.clustering.embedding import embed, solver_settings
from fedgtv.clustering.groups import encode_groups, in_node_order
from fedgtv.clustering.limits import require_dimensions
from fedgtv.clustering.links import read_links
from fedgtv.clustering.problem import Settings
from fedgtv.clustering.rounding import balance_notes, balanced_labels, kmeans_labels
from fedgtv.errors import FedGTVWarning, InputError, unknown
from fedgtv.support.checks import number, whole

AFFINITIES = ("precomputed", "rbf", "nearest_neighbors")
ROUNDINGS = ("balanced", "kmeans")


class FairSpectralClustering(ClusterMixin, BaseEstimator):
    """Spectral clustering in which every cluster holds each group in about its population share.

    Parameters
    ----------
    n_clusters : at most n - h + 1, for n nodes in h groups.
    affinity : "precomputed" for an (n, n) matrix or a networkx graph; "rbf" or "nearest_neighbors" for
        (n, d) feature rows.
    solver : "auto", "block", "arpack" or "dense", which are exact, or "admm", which solves a surrogate.
    assign_labels : "balanced", or "kmeans" for the published pipeline, which guarantees no balance.
    slack : from 0 to 1. With "balanced", a group with population share p has between (1 - slack) p s and
        p s / (1 - slack) members in a cluster of size s, rounded outwards to whole members.
    gamma : of the kernel exp(-gamma ||x - y||^2) of "rbf"; 1/d by default.
    n_neighbors : for "nearest_neighbors".
    tol, max_iter : when an iterative solver stops; each has its own defaults.
    device : a torch device, on which "block" multiplies by a dense affinity.
    random_state : a seed, a NumPy generator, or None for a fresh seed.

    Attributes
    ----------
    labels_ : (n,), numbered in order of first appearance.
    affinity_matrix_ : (n, n), the weights that were clustered.
    embedding_ : (n, n_clusters), the H of `fair_embedding`.
    cost_ : tr H'(D - W)H.
    fairness_residual_ : ||Q'X||, for X = D^1/2 H and an orthonormal basis Q of D^-1/2 F.
    eigen_residual_ : how far X is from an invariant subspace of the exact problem.
    converged_, solver_ : whether the solver met its tolerance, and which one ran.
    notes_ : what `fit` warned about.
    """

    def __init__(
        self,
        n_clusters: int = 5,
        *,
        affinity: str = "precomputed",
        solver: str = "auto",
        assign_labels: str = "balanced",
        slack: float = 0.2,
        gamma: float | None = None,
        n_neighbors: int = 10,
        tol: float | None = None,
        max_iter: int | None = None,
        device: str | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.affinity = affinity
        self.solver = solver
        self.assign_labels = assign_labels
        self.slack = slack
        self.gamma = gamma
        self.n_neighbors = n_neighbors
        self.tol = tol
        self.max_iter = max_iter
        self.device = device
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        sensitive_features: Any = None,
        must_link: Any = None,
        cannot_link: Any = None,
    ) -> Self:
        """Cluster X. `y` is ignored, as by every scikit-learn clusterer.

        `sensitive_features` is (n,), (n, a) for the intersections of a attributes, or None for plain
        spectral clustering; it follows the order of the rows or nodes, unless it is keyed by a graph's nodes.
        Links are pairs of row numbers, or of a graph's nodes. They outrank balance.
        """
        self.fit_quietly(X, sensitive_features, must_link, cannot_link)
        if y is not None and sensitive_features is None:
            self.notes_.append("y is ignored; for fair clusters, pass the groups as sensitive_features")
        for note in self.notes_:
            warnings.warn(note, FedGTVWarning, stacklevel=2)
        return self

    def fit_quietly(
        self, X: Any, attributes: Any, must_link: Any = None, cannot_link: Any = None, names: Any = None
    ) -> Self:
        """`fit` without its warnings, for a caller that shows `notes_` itself. Links may use `names`."""
        settings, k = check_options(self), self.n_clusters
        data = as_affinity(X) if self.affinity == "precomputed" else feature_rows(X)
        n, self.n_features_in_ = data.weights.shape if isinstance(data, Affinity) else data.shape
        groups = encode_groups(in_node_order(attributes, X), n)
        require_dimensions(k, n, len(groups.names))
        names = names or (list(X) if isinstance(X, nx.Graph) else range(n))
        links = read_links(must_link, cannot_link, names, k)
        affinity = data if isinstance(data, Affinity) else feature_affinity(self, data)

        embedding = embed(affinity, groups, k, self.solver, settings)
        self.notes_ = embedding.notes + _component_notes(affinity, k)
        if self.assign_labels == "kmeans":
            labels = kmeans_labels(embedding.H, groups, links, settings.rng)
        else:
            labels = balanced_labels(embedding.H, affinity, groups, self.slack, links, settings.rng)
            self.notes_ += balance_notes(labels, groups, self.slack)
        self.labels_ = pd.factorize(labels)[0]
        self.affinity_matrix_ = affinity.weights
        self.embedding_ = embedding.H
        self.cost_ = embedding.cost
        self.fairness_residual_ = embedding.fairness_residual
        self.eigen_residual_ = embedding.eigen_residual
        self.converged_ = embedding.converged
        self.solver_ = embedding.solver
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.sparse = self.affinity == "precomputed"
        return tags


def check_options(model: FairSpectralClustering) -> Settings:
    """Refuse bad options, which needs no data, and return the solver's share of them."""
    whole("n_clusters", model.n_clusters)
    whole("n_neighbors", model.n_neighbors)
    if model.affinity not in AFFINITIES:
        raise unknown("affinity", model.affinity, AFFINITIES)
    if model.assign_labels not in ROUNDINGS:
        raise unknown("assign_labels", model.assign_labels, ROUNDINGS)
    number("slack", model.slack, at_most=1)
    if model.gamma is not None:
        number("gamma", model.gamma, positive=True)
        if model.affinity != "rbf":
            raise InputError(f"gamma applies to the affinity 'rbf', not to {model.affinity!r}")
    return solver_settings(model.solver, model.tol, model.max_iter, model.device, model.random_state)


def feature_affinity(model: FairSpectralClustering, rows: np.ndarray) -> Affinity:
    if model.affinity == "rbf":
        return rbf_affinity(rows, model.gamma)
    return neighbor_affinity(rows, model.n_neighbors)


def _component_notes(affinity: Affinity, k: int) -> list[str]:
    count = affinity.count_components()
    if count == 1:
        return []
    return [
        f"the graph has {count} connected components (an isolated node is one); "
        f"the clusters follow them as far as k = {k} and balance allow"
    ]
