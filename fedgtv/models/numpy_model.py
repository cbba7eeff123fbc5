"""A model that the user writes in plain NumPy. docs/models.md lists the methods that it may have."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.data.rows import Rows
from fedgtv.data.targets import check_task
from fedgtv.errors import InputError
from fedgtv.models.base import Curvature, Learner, Losses, Model, Schema, Shard, row_scores
from fedgtv.models.user_code import SteppedLosses, alike, blame, diverged

REQUIRED = ("loss", "gradient", "predict")
LOCAL_STEPS = 5  # in a pass of a model that is not known to be convex
MOST_HALVINGS = 200
ROUNDING = 1e-13  # relative to the loss, a change below this says nothing about curvature
FAINT_STRENGTH = 1e-6  # the user's proximal step is never called with strength 0


@dataclass(frozen=True)
class NumpyModel(Model):
    """Wraps an object with `loss(w, X, y)`, `gradient(w, X, y)` and `predict(w, X)`."""

    code: Any

    def __post_init__(self) -> None:
        if missing := [name for name in REQUIRED if not self.has(name)]:
            raise InputError(
                f"{type(self.code).__name__} is not a model: it has no `{missing[0]}` method; write loss, "
                "gradient and predict, or wrap it in fedgtv.models.Torch or fedgtv.models.Sklearn"
            )
        check_task(self.task)

    @property
    def name(self) -> str:
        return type(self.code).__name__

    @property
    def task(self) -> str | None:
        return getattr(self.code, "task", None)

    def has(self, method: str) -> bool:
        return callable(getattr(self.code, method, None))

    def call(self, method: str, shape: tuple[int, ...], *arguments: Any) -> Array:
        result = np.asarray(getattr(self.code, method)(*arguments), dtype=float)
        if result.shape != shape:
            wanted = f"shape {shape}" if shape else "one number, the mean over the rows"
            raise InputError(f"the model's `{method}` returned shape {result.shape}; it must return {wanted}")
        return result

    def prepare(self, schema: Schema) -> Learner:
        return NumpyLearner(self, schema)


class NumpyLearner(Learner):
    def __init__(self, model: NumpyModel, schema: Schema) -> None:
        self.model, self.schema = model, schema
        n_features = math.prod(schema.feature_shape)
        start = (
            model.code.initial(n_features, schema.n_classes) if model.has("initial") else np.zeros(n_features)
        )
        self.start = np.array(start, dtype=float)
        if self.start.ndim != 1 or not self.start.size or not np.isfinite(self.start).all():
            raise InputError(
                f"the model's `initial` must return a flat, finite vector, not shape {self.start.shape}"
            )
        self.size = len(self.start)
        self.convex = bool(getattr(model.code, "convex", False))
        newton = self.convex and model.has("hessian")
        self.offers = frozenset({"gradient", "reach"} | ({"curvature"} if newton else set()))

    def initial(self) -> Array:
        return self.start

    def initial_private(self) -> Array:
        """The step size, which backtracking adapts."""
        return np.ones(1)

    def losses(self, shard: Shard) -> Losses:
        return NumpyLosses(self, shard)

    def outputs(self, w: Array, private: Array, exported: bytes | None, X: Array) -> Array:
        outputs = np.asarray(self.model.code.predict(_read_only(w), _read_only(X)), dtype=float)
        classes = np.arange(self.schema.n_classes)
        if outputs.shape == ((len(X), len(classes)) if len(classes) else (len(X),)):
            return outputs
        if outputs.shape == (len(X),) and np.isin(outputs, classes).all():
            return (outputs[:, None] == classes).astype(float)
        wanted = (
            f"class indices, or scores of shape {(len(X), len(classes))}" if len(classes) else "a value a row"
        )
        raise InputError(
            f"the model's `predict` returned shape {outputs.shape} for {len(X)} rows; it must return {wanted}"
        )


class NumpyLosses(SteppedLosses):
    def __init__(self, learner: NumpyLearner, shard: Shard) -> None:
        super().__init__(shard)
        self.learner, self.model = learner, learner.model
        self.private = np.ones((shard.rows.n_clients, 1))
        self.holders = np.flatnonzero(shard.rows.counts)
        self.n_steps = 1 if learner.convex else LOCAL_STEPS
        self._last_gradient = np.empty(0), np.empty(0)

    def evaluate(self, W: Array, rows: Rows) -> tuple[Array, Array]:
        holders, score = np.flatnonzero(rows.counts), np.zeros(len(W))
        for client in holders.tolist():
            X, y = rows.of(client)
            with blame(self.shard.ids[client]):
                score[client] = row_scores(
                    self.learner.outputs(W[client], self.private[client], None, X), y
                ).mean()
        return self._each("loss", (), W, rows, holders), score

    def value(self, W: Array) -> Array:
        return self._value(W, self.holders)

    def candidate_losses(self, table: Array, picks: Array) -> Array:
        return np.column_stack(
            [self._each("loss", (), table[pick], self.shard.rows, self.holders) for pick in picks.T]
        )

    def gradient(self, W: Array) -> Array:
        if not np.array_equal(W, self._last_gradient[0]):  # solvers ask for it, then step from the same point
            gradient = self._each("gradient", W.shape[1:], W, self.shard.rows, self.holders)
            self._last_gradient = W.copy(), self.shard.weights[:, None] * gradient
        return self._last_gradient[1].copy()

    def hessians(self, W: Array) -> Array:
        hessians = self._each("hessian", W.shape[1:] * 2, W, self.shard.rows, self.holders)
        return hessians * self.shard.weights[:, None, None]

    def curvature(self, W: Array, shift: Array) -> Curvature:
        hessians = self.hessians(W)
        # Where the loss is flat, as Huber's is far out, only this keeps Newton's step finite.
        floor = 1e-6 * np.linalg.norm(self.gradient(W), axis=1)
        hessians += (shift + floor)[:, None, None] * np.eye(W.shape[1])
        inverse = np.linalg.pinv(hessians, rtol=1e-12, hermitian=True)
        return Curvature(lambda R: (inverse @ R[:, :, None])[:, :, 0], None)

    def reach(self) -> Array:
        # Backtracking takes steps so long that more of them carry little further.
        return np.where(self.shard.rows.counts > 0, self.private[:, 0], np.inf)

    def proximal(self, anchor: Array, strength: Array, at: Array, round_number: int) -> Array:
        if self.model.has("proximal"):
            W = self._exact_step(anchor, strength, at, round_number)
        else:
            W, value = at, self.value(at)
            for _ in range(self.n_steps):
                W, value = self._gradient_step(anchor, strength, W, value, round_number)
        return np.where(((self.shard.rows.counts == 0) & (strength > 0))[:, None], anchor, W)

    def _exact_step(self, anchor: Array, strength: Array, at: Array, round_number: int) -> Array:
        W, shard = at.copy(), self.shard
        for client in self.holders.tolist():
            centre, pull = anchor[client], strength[client] / shard.weights[client]
            centre, pull = (centre, pull) if pull else (at[client], FAINT_STRENGTH)
            X, y = map(_read_only, shard.rows.of(client))
            with blame(shard.ids[client], round_number):
                W[client] = self.model.call("proximal", centre.shape, _read_only(centre), pull, X, y)
        return W

    def _gradient_step(
        self, anchor: Array, strength: Array, W: Array, value: Array, round_number: int
    ) -> tuple[Array, Array]:
        """Minimise the quadratic bound of curvature 1 / step, halving a client's step until it holds."""
        gradient, step = self.gradient(W), self.private[:, 0].copy()
        descent = -gradient - strength[:, None] * (W - anchor)
        noise, pending, new_value = ROUNDING * np.abs(value), self.holders, value.copy()
        move, excess, bound = np.zeros(W.shape), np.zeros(len(W)), np.zeros(len(W))
        for _ in range(MOST_HALVINGS):
            move[pending] = (descent / (1 / step + strength)[:, None])[pending]
            with np.errstate(all="ignore"):  # a step that is too long may overflow
                new_value[pending] = self._value(W + move, pending)[pending]
                excess = new_value - value - np.einsum("ij,ij->i", gradient, move)
                bound = np.einsum("ij,ij->i", move, move) / (2 * step)
            pending = np.flatnonzero(~(excess <= bound + noise) | np.isinf(excess))
            if not len(pending):
                could_be_longer = (excess < bound / 4) & (bound > 100 * noise) & (step * strength < 100)
                self.private = np.where(could_be_longer, 2 * step, step)[:, None]
                return W + move, new_value
            step[pending] /= 2
        remedy = "its loss or gradient is not finite; fedgtv.check_model tests both"
        raise diverged(self.shard.ids[pending[0]], round_number, remedy)

    def _value(self, W: Array, clients: Array) -> Array:
        return self.shard.weights * self._each("loss", (), W, self.shard.rows, clients)

    def _each(self, method: str, shape: tuple[int, ...], W: Array, rows: Rows, clients: Array) -> Array:
        """`method` for each of `clients`, and zeros for the others."""
        result, W = np.zeros((len(W), *shape)), _read_only(W)
        if self.model.has(batched := f"batched_{method}"):
            for group in alike(clients, rows.counts):
                chosen = rows.offsets[group, None] + np.arange(rows.counts[group[0]])
                with blame(self.shard.ids[group[0]], others=len(group) - 1):
                    arguments = W[group], rows.X[chosen], rows.y[chosen]
                    result[group] = self.model.call(batched, (len(group), *shape), *arguments)
            return result
        X, y, offsets = _read_only(rows.X), _read_only(rows.y), rows.offsets.tolist()
        for client in clients.tolist():
            own = slice(offsets[client], offsets[client + 1])
            with blame(self.shard.ids[client]):
                result[client] = self.model.call(method, shape, W[client], X[own], y[own])
        return result


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
