"""What a method knows of the federation, and views of it with other rows or another form of the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np

from fedgtv.arrays import Array
from fedgtv.config.options import Plan
from fedgtv.data import Encoding
from fedgtv.errors import InputError
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.early import EarlyMeasurements
from fedgtv.federation.folds import N_FOLDS, fold_counts
from fedgtv.federation.handles import Handles, Models
from fedgtv.federation.history import History
from fedgtv.federation.node import Turn
from fedgtv.federation.roster import Roster
from fedgtv.federation.scope import Scope
from fedgtv.models.base import Learner, Model, Schema


class Observer(Protocol):
    """Follows a method's final training, as its curve does."""

    @property
    def round(self) -> int: ...

    @property
    def stopped(self) -> bool: ...

    def begin(self) -> None: ...

    def after_round(self, models: Models) -> None: ...


@dataclass
class Shared:
    """What all views of one federation have in common."""

    handles: Handles
    turn: Turn | None = None
    latest: Models | None = None
    memo: dict[str, Any] = field(default_factory=dict)
    early: EarlyMeasurements = field(default_factory=EarlyMeasurements)


@dataclass(frozen=True)
class View:
    """The part of `Clients` that sends nothing."""

    federation: Federation
    plan: Plan
    encoding: Encoding
    schema: Schema
    base_model: Model
    base_learner: Learner
    shared: Shared
    scope: Scope = field(default_factory=Scope)
    excluded: Array | None = None
    """A mask of clients that count for nothing in a pooled model."""
    observer: Observer | None = None
    observed: bool = True
    stop_after: Callable[[int, Models], bool] | None = None
    """The tuner's say in when a loop ends."""

    @property
    def roster(self) -> Roster:
        """The clients' ids, groups and attributes."""
        return self.federation.roster

    @property
    def history(self) -> History:
        return self.federation.history

    @property
    def n_clients(self) -> int:
        return len(self.roster.ids)

    @property
    def model(self) -> Model:
        return self.scope.model(self.base_model)

    @property
    def learner(self) -> Learner:
        """The model, sized for the data: ``size``, ``initial()``, ``convex`` and what it ``offers``."""
        return self.scope.learner(self.base_learner)

    @property
    def counts(self) -> Array:
        """Each client's training rows in this view; 0 for a lost or excluded client."""
        counts = self.roster.counts.copy()
        counts[self.federation.lost] = 0
        if self.excluded is not None:
            counts[self.excluded] = 0
        return (
            counts
            if self.scope.fold is None
            else counts - fold_counts(counts, self.scope.fold, self.schema.seed)
        )

    @property
    def scored(self) -> Array:
        """A mask of the clients whose scores count. It is the simulator's knowledge, and not for methods."""
        return np.ones(self.n_clients, bool)

    def without_fold(self, fold: int) -> Self:
        """A view that trains without one of five folds, whose rows are then the "validation" rows."""
        return replace(self.unobserved(), scope=replace(self.scope, fold=fold))

    def folds(self, most: int) -> list[Self]:
        """Views that each leave one fold out, for up to `most` folds that leave rows on both sides."""
        views = map(self.without_fold, range(N_FOLDS))
        return [view for view in views if 0 < view.counts.sum() < self.counts.sum()][:most]

    def with_ridge(self, ridge: float | None) -> Self:
        """A view whose model has this ridge. None changes nothing."""
        if ridge is not None and self.learner.ridge is None:
            raise InputError(f"the model {self.model.name} has no ridge to set")
        if ridge is None:
            return self
        standardised = self.scope.standardised or self.scope.standardised_ridge
        return replace(self, scope=replace(self.scope, ridge=ridge, standardised_ridge=standardised))

    def standardised(self, *, centred: bool = True, keep_ridge: bool = False) -> Self:
        """A view in which a built-in linear model sees standardised features and a standardised target.

        Its parameters, losses and any ridge set in it are in those units; the run converts the final models
        back. So is the model's default ridge, unless `keep_ridge`. For other models nothing changes.
        """
        if self.learner.scaling is None:
            return self
        view = replace(self, scope=replace(self.scope, standardised=True, centred=centred))
        given = keep_ridge or self.scope.ridge is not None or getattr(self.learner, "ridge_is_given", True)
        return view if given else view.with_ridge(self.learner.ridge)

    def with_class_shares(self, pseudo_counts: Sequence[float] | None = None) -> Self:
        """A view whose classifier adds each client's log class shares, unless the model turns them off."""
        wanted = self.schema.task != "regression" and (True if pseudo_counts is None else pseudo_counts)
        return replace(self, scope=replace(self.scope, class_shares=wanted))

    def mixing(self, components: int | None) -> Self:
        """A view in which each client's model is a mixture of this many of the run's, or with None is not."""
        return replace(self, scope=replace(self.scope, components=components))

    def excluding(self, clients: Array | None) -> Self:
        """A view in which the marked clients have no rows in `counts`, and no say in a pooled model."""
        return replace(self, excluded=clients)

    def unobserved(self) -> Self:
        """A view for work whose models are not yet the method's. Its rounds count, but are not scored."""
        if self.observer:
            self.observer.begin()
        return replace(self, observed=False, stop_after=None)

    def like(self, models: Models) -> Self:
        """The view in which `models` were trained, with this one's rows."""
        return replace(self, scope=replace(models.scope, fold=self.scope.fold))
