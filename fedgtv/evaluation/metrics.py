"""Metrics as sums over a client's rows, so that a node reports numbers and never a row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from inspect import signature
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.data.rows import Rows
from fedgtv.data.targets import Target
from fedgtv.errors import InputError
from fedgtv.support import plugins

EPSILON = np.finfo(float).eps
RESERVED = (  # the other columns of curves and of a study's table
    *("method", "cell", "seed", "round", "rounds", "bytes", "error", "warnings", "settings"),
    *("score", "worst_decile", "client_mean", "loss", "parameter_error", "ari", "nmi"),
)


@dataclass(frozen=True)
class Predictions:
    """Encoded `rows`, and a model's values (rows,) or class probabilities (rows, classes) for them."""

    rows: Rows
    outputs: Array
    target: Target

    @cached_property
    def truth(self) -> Array:
        """The targets in the user's units or labels. A label unseen in training becomes one of no class."""
        y, classes = self.rows.y, self.target.classes
        if classes is None or y.min(initial=0) >= 0:
            return self.target.decode(y)
        unseen = max(classes) + ("?" if isinstance(classes[0], str) else 1)
        return Target(None, [*classes, unseen]).decode(y)

    @cached_property
    def errors(self) -> Array:
        return (self.outputs - self.rows.y) * self.target.scale

    @cached_property
    def classes(self) -> Array:
        return self.outputs.argmax(axis=1)


def _ratio(numerator: Array, denominator: Array) -> Array:
    return np.divide(numerator, denominator, out=np.full(np.shape(numerator), np.nan), where=denominator > 0)


def _mean(sums: Array) -> Array:
    return _ratio(sums[..., 0], sums[..., 1])


@dataclass(frozen=True)
class Metric:
    """`sums` gives a row of numbers for each client. `value` reads such a row, or the total of several.

    A value that is undefined, such as the AUC of one class, is NaN.
    """

    name: str
    label: str
    task: str | None
    higher_is_better: bool
    sums: Callable[[Predictions], Array]
    value: Callable[[Array], Array] = _mean


def _of_rows(values: Callable[[Predictions], Array]) -> Callable[[Predictions], Array]:
    return lambda seen: np.column_stack([seen.rows.sums(values(seen).astype(float)), seen.rows.counts])


def _weighted_by_rows(values: Array, counts: Array) -> Array:
    """Sums for a metric that only a client's rows together give."""
    defined = np.isfinite(values)
    return np.column_stack([np.where(defined, values, 0) * counts, defined * counts])


def _log_losses(seen: Predictions) -> Array:
    y = seen.rows.y
    return -np.log(np.maximum(np.where(y < 0, 0, seen.outputs[np.arange(len(y)), y]), EPSILON))


def _class_counts(seen: Predictions) -> Array:
    """(clients, 3, classes + 1): the right, true and predicted rows. The last class is any unseen label."""
    rows, width = seen.rows, seen.outputs.shape[1] + 1

    def count(labels: Array, weights: Array | None = None) -> Array:
        cells = np.bincount(rows.owner * width + labels % width, weights, rows.n_clients * width)
        return cells.reshape(-1, width)

    return np.stack([count(rows.y, seen.classes == rows.y), count(rows.y), count(seen.classes)], axis=1)


def _mean_of_defined(values: Array) -> Array:
    return _ratio(np.nansum(values, axis=-1), np.isfinite(values).sum(axis=-1))


def _balanced_accuracy(counts: Array) -> Array:
    return _mean_of_defined(_ratio(counts[..., 0, :], counts[..., 1, :]))


def _f1(counts: Array) -> Array:
    by_class = _ratio(2 * counts[..., 0, :], counts[..., 1, :] + counts[..., 2, :])
    return by_class[..., 1] if counts.shape[-1] == 3 else _mean_of_defined(by_class)


def _auc(seen: Predictions) -> Array:
    """Mann and Whitney's statistic for each class against the rest, averaged over the classes."""
    rows, n_classes = seen.rows, seen.outputs.shape[1]
    by_class = []
    for label in [1] if n_classes == 2 else range(n_classes):
        positive = (rows.y == label).astype(float)
        ranks, count = rows.sums(positive * _ranks(seen.outputs[:, label], rows)), rows.sums(positive)
        by_class.append(_ratio(ranks - count * (count - 1) / 2, count * (rows.counts - count)))
    return _weighted_by_rows(_mean_of_defined(np.column_stack(by_class)), rows.counts)


def _ranks(scores: Array, rows: Rows) -> Array:
    """From 0 within each client. Equal scores share their mean rank."""
    order = np.lexsort((scores, rows.owner))
    ties = np.cumsum((np.diff(scores[order], prepend=np.nan) != 0) | (rows.rank == 0)) - 1
    ranks = np.empty(len(scores))
    ranks[order] = (np.bincount(ties, rows.rank) / np.bincount(ties))[ties]
    return ranks


def _moments(seen: Predictions) -> Array:
    y = seen.rows.y
    return seen.rows.sums(np.column_stack([np.ones(len(y)), y, y**2, (seen.outputs - y) ** 2]))


def _r2(sums: Array) -> Array:
    count, total, squares, errors = np.moveaxis(sums, -1, 0)
    spread = squares - total**2 / np.maximum(count, 1)
    return 1 - _ratio(errors, np.where(spread > count * EPSILON * squares, spread, 0))  # else only rounding


METRICS = {
    metric.name: metric
    for metric in (
        Metric("accuracy", "accuracy", "classification", True, _of_rows(lambda p: p.classes == p.rows.y)),
        Metric(
            "balanced_accuracy",
            "balanced accuracy",
            "classification",
            True,
            _class_counts,
            _balanced_accuracy,
        ),
        Metric("auc", "AUC", "classification", True, _auc),
        Metric("f1", "F1", "classification", True, _class_counts, _f1),
        Metric("log_loss", "log loss", "classification", False, _of_rows(_log_losses)),
        Metric("mse", "mean squared error", "regression", False, _of_rows(lambda p: p.errors**2)),
        Metric("mae", "mean absolute error", "regression", False, _of_rows(lambda p: np.abs(p.errors))),
        Metric("r2", "R\N{SUPERSCRIPT TWO}", "regression", True, _moments, _r2),
    )
}
DEFAULTS = {"classification": "accuracy", "regression": "mse"}


def choose_metrics(specs: Any, task: str) -> list[Metric]:
    """From names, functions and "module:function" texts. The first is the run's score."""
    specs = DEFAULTS[task] if specs is None else specs
    specs = specs.split(",") if isinstance(specs, str) else [specs] if callable(specs) else specs
    if isinstance(specs, Mapping):
        chosen = [_from_spec(spec, task, str(name)) for name, spec in specs.items()]
    elif isinstance(specs, list | tuple):
        chosen = [_from_spec(spec, task) for spec in specs]
    else:
        chosen = []
    if not chosen:
        raise InputError(f"metrics must be a list of names or functions, such as ['auc'], not {specs!r}")
    names = [metric.name for metric in chosen]
    for metric in chosen:
        if metric.task not in (None, task):
            fitting = ", ".join(name for name, other in METRICS.items() if other.task == task)
            raise InputError(f"the metric {metric.name!r} does not suit a {task}; choose from {fitting}")
        if metric.name in RESERVED or names.count(metric.name) > 1:
            raise InputError(
                f"the name {metric.name!r} is taken; name the metrics yourself, as {{'mine': function}}"
            )
    return chosen


def _from_spec(spec: Any, task: str, name: str | None = None) -> Metric:
    found = plugins.resolve("metric", spec, METRICS)
    if isinstance(found, Metric):
        return found if name is None else replace(found, name=name)
    if not callable(found):
        raise InputError(f"a metric is a name or a function of (truth, predictions), not {spec!r}")
    own_name = getattr(getattr(found, "func", found), "__name__", type(found).__name__)
    name = name or own_name.strip("<>")
    # scikit-learn's conventions give the direction, and whether probabilities are wanted.
    lower = any(text.endswith(("loss", "error", "deviance")) for text in (name, own_name))
    higher = not lower and (task == "classification" or "score" in (name[-5:], own_name[-5:]))
    second = [*signature(found).parameters, "", ""][1]
    probabilities = "prob" in second or "score" in second or own_name == "log_loss"
    return Metric(name, name, None, higher, lambda seen: _call(found, name, seen, probabilities))


def _call(function: Callable[..., Any], name: str, seen: Predictions, probabilities: bool) -> Array:
    rows, outputs = seen.rows, seen.outputs
    if outputs.ndim == 1 or not probabilities:
        outputs = seen.target.decode(outputs if outputs.ndim == 1 else seen.classes)
    elif outputs.shape[1] == 2:
        outputs = outputs[:, 1]
    values = np.full(rows.n_clients, np.nan)
    for client in np.flatnonzero(rows.counts):
        own = slice(*rows.offsets[client : client + 2])
        try:
            value = function(seen.truth[own].copy(), outputs[own].copy())
        except ValueError as error:
            raise InputError(
                f"the metric {name!r} failed on one client's rows, which may lack a class: {error}"
            ) from error
        if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
            raise InputError(f"the metric {name!r} must return one number, not {value!r}")
        values[client] = value
    return _weighted_by_rows(values, rows.counts)


def summarise(metric: Metric, by_client: Array, total: Array) -> dict[str, float]:
    """The metric over all rows, its mean over clients, and its mean over the worst tenth of them."""
    known = np.sort(by_client[np.isfinite(by_client)])
    worst = (known if metric.higher_is_better else known[::-1])[: max(1, len(known) // 10)]
    return {
        "rows": float(metric.value(total)),
        "clients": float(known.mean()) if len(known) else np.nan,
        "worst_decile": float(worst.mean()) if len(known) else np.nan,
    }
