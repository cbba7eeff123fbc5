"""A linear classifier for each cluster of several partitions, all trained in the same round trips."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from fedgtv.arrays import Array
from fedgtv.federation.clients import Clients
from fedgtv.federation.operation import Lookup, PerClient
from fedgtv.methods.gtvmin.classifiers.kronecker import Kronecker
from fedgtv.methods.gtvmin.classifiers.lbfgs import SideBySide
from fedgtv.methods.gtvmin.classifiers.linear_operations import RowSums, SecondMoments
from fedgtv.models.linear_losses import LinearLearner

MOST_STEPS = 40
TOLERANCE = 0.02  # nats that a cluster's objective may still fall
STEADY = 0.1  # a precision has settled once its log moves by less
WIDEST_FULL = 1024  # features; past this, only the diagonal of their second moments is used
MOST_MOMENTS = 50_000_000
WEAKEST, STRONGEST = 1e-6, 1e3  # a prior's precision, in squared lengths of a row


@dataclass(frozen=True)
class Moments:
    """The mean of x x' in each group of a fine partition, from which any cluster's is mixed."""

    groups: Array
    counts: Array
    means: Array

    @classmethod
    def gather(cls, clients: Clients, groups: Array) -> "Moments":
        width = cast(LinearLearner, clients.learner).shape[0]
        diagonal = width > WIDEST_FULL or (int(groups.max()) + 1) * width**2 > MOST_MOMENTS
        operation = SecondMoments(PerClient(groups), int(groups.max()) + 1, diagonal)
        sums = clients.run(operation)["sums"]
        return cls(groups, clients.counts, (sums.T / np.maximum(np.bincount(groups, clients.counts), 1)).T)

    @property
    def row_length(self) -> float:
        """A typical client's mean squared length of a row."""
        lengths = self.means.sum(axis=1) if self.means.ndim == 2 else np.einsum("gii->g", self.means)
        return float(np.median(lengths[self.groups[self.counts > 0]])) or 1.0

    def of(self, labels: Array) -> Kronecker:
        rows = np.zeros((labels.max() + 1, len(self.means)))
        np.add.at(rows, (labels, self.groups), self.counts)
        return Kronecker.of(
            np.tensordot(rows / np.maximum(rows.sum(axis=1, keepdims=True), 1), self.means, 1)
        )


@dataclass(frozen=True)
class ClusterModels:
    """One partition's models, (clusters, size). `ridge` is the given one, or the evidence's."""

    labels: Array
    centres: Array
    ridge: float
    log_evidence: float


def train(
    clients: Clients,
    partitions: Sequence[Array],
    curvatures: Sequence[Kronecker],
    ridges: Sequence[float] | None = None,
) -> list[ClusterModels]:
    """Minimise each cluster's summed loss + rows * ridge * ||w||^2, by L-BFGS with one round trip a step.

    Without `ridges`, each cluster's is moved towards the evidence's maximum in every step (MacKay's update).
    """
    learner, curvature = cast(LinearLearner, clients.learner), Kronecker.joined(list(curvatures))
    sizes = np.array([labels.max() + 1 for labels in partitions])
    ends = np.cumsum(sizes)
    # The clients of one cell share a cluster in every partition, so nodes can sum over them.
    problems, cells = np.unique(np.column_stack(partitions) + ends - sizes, axis=0, return_inverse=True)
    rows = np.concatenate([np.bincount(labels, clients.counts) for labels in partitions])
    row_length = np.maximum(curvature.values.sum(axis=1), 1e-12)
    precisions = row_length / learner.shape[0] if ridges is None else 2 * np.repeat(ridges, sizes) * rows
    precisions = np.maximum(precisions, WEAKEST * row_length)
    descent, models = SideBySide(ends[-1], learner.size), clients.new_models()
    by_class, sums = (
        np.zeros((ends[-1], learner.n_outputs)),
        np.zeros((ends[-1], 1 + learner.n_outputs + learner.size)),
    )
    for _ in range(MOST_STEPS):
        sent = Lookup(descent.trial, problems[cells])
        reply = clients.run(RowSums(sent, PerClient(cells), len(problems)), models)["sums"]
        sums[:] = 0
        np.add.at(sums, problems, reply)
        values, new_by_class, gradients = np.split(sums, [1, 1 + learner.n_outputs], axis=1)
        kept = descent.update(values[:, 0], gradients, precisions[:, None])
        by_class[kept] = new_by_class[kept]
        drift = 0.0
        if ridges is None:
            lengths = np.square(descent.best).sum(axis=1)
            wanted = curvature.effective_parameters(by_class, precisions) / np.maximum(lengths, 1e-300)
            wanted = np.clip(wanted, WEAKEST * row_length, STRONGEST * row_length)
            # Far from the minimiser the update means little.
            moves = np.clip(np.log(wanted / precisions), -0.7, 0.7) * (
                kept & (descent.remaining < 0.05 * rows)
            )
            precisions, drift = precisions * np.exp(moves), np.average(np.abs(moves), weights=rows)
        descent.aim(precisions[:, None], partial(curvature.solve, by_class=by_class, precisions=precisions))
        if drift < STEADY and (descent.remaining < np.maximum(TOLERANCE, 1e-4 * rows)).all():
            break
    evidence = curvature.log_evidence(descent.best, descent.values, by_class, precisions)
    found = []
    for index, (labels, own) in enumerate(zip(partitions, map(slice, ends - sizes, ends), strict=True)):
        if ridges is None:  # one ridge serves the run: the geometric mean over the rows
            ridge = np.exp(
                np.average(np.log(precisions[own] / 2 / np.maximum(rows[own], 1)), weights=rows[own])
            )
        else:
            ridge = ridges[index]
        found.append(ClusterModels(labels, descent.best[own], float(ridge), float(evidence[own].sum())))
    return found
