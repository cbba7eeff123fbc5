"""Batched losses of models whose scores are linear in the features."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedgtv.arrays import Array
from fedgtv.data.rows import Rows
from fedgtv.models.base import Curvature, Learner, Losses, Shard, row_scores
from fedgtv.models.blocks import Block, gram_solver, stack
from fedgtv.models.links import Link, SquaredError

GATHERED_NUMBERS = 4_000_000  # how many numbers scoring candidates holds at once


@dataclass
class LinearLearner(Learner):
    """A client's vector is a (features, outputs) matrix flattened by rows, so intercepts come last."""

    link: Link
    n_features: int
    n_outputs: int
    intercept: bool
    ridge: float

    offers = frozenset({"gradient", "smoothness", "curvature"})
    convex = True

    def __post_init__(self) -> None:
        self.shape = (self.n_features + self.intercept, self.n_outputs)
        self.size = self.shape[0] * self.n_outputs
        self.quadratic = isinstance(self.link, SquaredError)
        # A client with one class only has no minimiser unless its intercept is penalised too.
        self.free_intercept = self.intercept and self.quadratic and self.ridge > 0

    def with_ridge(self, ridge: float) -> Learner:
        return replace(self, ridge=ridge)

    def losses(self, shard: Shard) -> Losses:
        return LinearLosses(self, shard)

    def outputs(self, w: Array, private: Array, exported: bytes | None, X: Array) -> Array:
        matrix = w.reshape(self.shape)
        scores = X.reshape(len(X), self.n_features) @ matrix[: self.n_features]
        return self.link.outputs(scores + matrix[-1] if self.intercept else scores)


class LinearLosses(Losses):
    def __init__(self, learner: LinearLearner, shard: Shard) -> None:
        super().__init__(shard)
        self.learner, self.link = learner, learner.link
        self.blocks = stack(shard.rows, learner.intercept)
        self.row_weights = [block.share * shard.weights[block.clients, None] for block in self.blocks]
        self.ridge = 2 * learner.ridge * shard.weights * (shard.rows.counts > 0)
        self._bound_solver: tuple[Array, Callable[[Array], Array]] | None = None

    def evaluate(self, W: Array, rows: Rows) -> tuple[Array, Array]:
        loss, score = np.zeros(len(W)), np.zeros(len(W))
        for block in self.blocks if rows is self.shard.rows else stack(rows, self.learner.intercept):
            Z = block.forward(self._matrices(W, block))
            scores = row_scores(self.link.outputs(Z.reshape(-1, Z.shape[2])), block.y.ravel())
            loss[block.clients] = (self.link.loss(Z, block.y) * block.share).sum(axis=1)
            score[block.clients] = (scores.reshape(block.y.shape) * block.share).sum(axis=1)
        return loss, score

    def value(self, W: Array) -> Array:
        return super().value(W) + np.einsum("ij,ij->i", W, self._ridge_gradient(W)) / 2

    def candidate_losses(self, table: Array, picks: Array) -> Array:
        losses = np.zeros(picks.shape)
        for block in self.blocks:
            clients = np.arange(len(picks))[block.clients]
            per_client = picks.shape[1] * (self.learner.size + block.y.shape[1] * self.learner.n_outputs)
            step = max(1, GATHERED_NUMBERS // per_client)
            for part in (slice(first, first + step) for first in range(0, len(clients), step)):
                candidates = table[picks[clients[part]]].reshape(-1, picks.shape[1], *self.learner.shape)
                if self.learner.n_outputs == 1:
                    Z = (candidates[..., 0] @ block.X[part].transpose(0, 2, 1))[..., None]
                else:
                    Z = block.X[part, None] @ candidates
                row_losses = self.link.loss(Z, block.y[part, None])
                losses[clients[part]] = np.einsum("bcm,bm->bc", row_losses, block.share[part])
        return losses

    def gradient(self, W: Array) -> Array:
        def of_block(index: int, matrices: Array) -> Array:
            block = self.blocks[index]
            slopes = self.link.slope(block.forward(matrices), block.y)
            return block.backward(slopes * self.row_weights[index][:, :, None])

        gradient = self._by_block(of_block, W)
        return gradient + self._ridge_gradient(W) if self.learner.ridge else gradient

    def smoothness(self) -> Array:
        largest = np.zeros(len(self.ridge))
        for block, weights in zip(self.blocks, self.row_weights, strict=True):
            if weights.size:
                largest[block.clients] = (
                    np.linalg.matrix_norm(block.X * np.sqrt(weights)[:, :, None], ord=2) ** 2
                )
        return self.link.bound * largest + self.ridge

    def proximal(self, anchor: Array, strength: Array, at: Array, round_number: int) -> Array:
        return at - self._solve_with_bound(strength)(self.gradient(at) + strength[:, None] * (at - anchor))

    def curvature(self, W: Array, shift: Array) -> Curvature:
        if self.learner.quadratic:
            return Curvature(self._solve_with_bound(shift), None)
        hessians = [
            self.link.hessian(block.forward(self._matrices(W, block)), block.y) for block in self.blocks
        ]
        solve = self._solver([per_row for per_row, _ in hessians], shift)
        products = [product for _, product in hessians if product is not None]

        def of_block(index: int, matrices: Array) -> Array:
            block = self.blocks[index]
            return block.backward(
                products[index](block.forward(matrices)) * self.row_weights[index][:, :, None]
            )

        def multiply(V: Array) -> Array:
            return self._by_block(of_block, V) + (self.ridge + shift)[:, None] * V

        return Curvature(solve, multiply if products else None)

    def pooled_hessians(self, labels: Array, n_labels: int) -> Array:
        size = self.learner.size
        hessians = np.zeros((n_labels, size, size))
        for block in self.blocks:
            for label in np.unique(labels[block.clients]):
                X = block.X[labels[block.clients] == label].reshape(-1, size)
                hessians[label] += 2 * X.T @ X
        penalised = np.arange(size - self.learner.intercept)
        rows = np.bincount(labels, self.shard.rows.counts, n_labels)
        hessians[:, penalised, penalised] += 2 * self.learner.ridge * rows[:, None]
        return hessians

    def _solve_with_bound(self, shift: Array) -> Callable[[Array], Array]:
        if self._bound_solver is None or not np.array_equal(self._bound_solver[0], shift):
            self._bound_solver = None  # free the old factors first
            self._bound_solver = shift.copy(), self._solver([self.link.bound] * len(self.blocks), shift)
        return self._bound_solver[1]

    def _solver(self, curvatures: list[Array] | list[float], shift: Array) -> Callable[[Array], Array]:
        solvers = [
            gram_solver(
                block.X,
                weights * curvature,
                (shift + self.ridge)[block.clients],
                self.ridge[block.clients] if self.learner.free_intercept else None,
            )
            for block, weights, curvature in zip(self.blocks, self.row_weights, curvatures, strict=True)
        ]
        return lambda R: self._by_block(lambda index, matrices: solvers[index](matrices), R)

    def _by_block(self, apply: Callable[[int, Array], Array], W: Array) -> Array:
        if len(self.blocks) == 1:
            return apply(0, self._matrices(W, self.blocks[0])).reshape(W.shape)
        result = np.empty(W.shape)
        for index, block in enumerate(self.blocks):
            result[block.clients] = apply(index, self._matrices(W, block)).reshape(-1, W.shape[1])
        return result

    def _matrices(self, W: Array, block: Block) -> Array:
        return W[block.clients].reshape(-1, *self.learner.shape)

    def _ridge_gradient(self, W: Array) -> Array:
        gradient = self.ridge[:, None] * W
        if self.learner.free_intercept:
            gradient[:, -1] = 0
        return gradient
