"""The evidence learner's round trips. Independent fits travel side by side, as numbered parts of one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fedgtv.arrays import Array
from fedgtv.federation.local import LocalClients, LocalModels
from fedgtv.federation.operation import Operation
from fedgtv.federation.replies import Each, Reduction, Total
from fedgtv.methods.gtvmin.evidence.beliefs import beliefs
from fedgtv.methods.gtvmin.evidence.families import Family, UserLikelihood, wild_features
from fedgtv.methods.gtvmin.evidence.likelihoods import Gaussian, Likelihood
from fedgtv.methods.gtvmin.evidence.posterior import Mixture, posterior, settled_posterior
from fedgtv.methods.gtvmin.evidence.search import Proposal, draw_components
from fedgtv.methods.gtvmin.evidence.structure import agreement_sums, gap_sums
from fedgtv.methods.gtvmin.evidence.sums import mixture_sums
from fedgtv.methods.gtvmin.keys import client_keys, uniform
from fedgtv.models.numpy_model import NumpyLearner

BATCH_NUMBERS = 2_000_000  # a node works on about this many cells of its rows at once
Batches = list[tuple[Array, Likelihood]]
_cached: WeakKeyDictionary[Any, tuple[bytes, Batches]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Survey(Operation):
    """Each client's key, and whether its features are wild. A user's model adds sums for its scales."""

    total_rows: int

    measures = True

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        shard, learner = node.losses.shard, node.learner
        keys = models.state["keys"] = client_keys(shard.rows, shard.positions, node.schema.seed)
        wild = models.state["wild"] = wild_features(learner, shard.rows, self.total_rows)
        reply: dict[str, Reduction] = {"keys": Each(keys), "wild": Each(wild)}
        if not isinstance(learner, NumpyLearner):
            return reply
        everyone = UserLikelihood(Family.of(learner), learner, shard.rows, list(shard.ids))
        return reply | _totals([everyone.survey()])


@dataclass(frozen=True)
class _OnBatches(Operation):
    """`chosen`, a `PerClient` mask, says who takes part from now on. None keeps the last one."""

    family: dict[str, Any]
    chosen: Array | None

    measures = True

    def batches(self, node: LocalClients, models: LocalModels) -> Iterator[tuple[Array, Likelihood]]:
        if self.chosen is not None:
            models.state["chosen"] = np.array(self.chosen)
        family, shard = Family(**self.family), node.losses.shard
        clients = np.flatnonzero(models.state["chosen"] & (node.counts > 0))
        portions = np.cumsum(node.counts[clients]) * family.size // BATCH_NUMBERS
        if portions.any():
            for portion in np.split(clients, np.flatnonzero(np.diff(portions)) + 1):
                yield from family.likelihoods(node.learner, shard, portion)
            return
        version = clients.tobytes() + family.units.tobytes()
        if _cached.get(node.losses, (None,))[0] != version:
            _cached[node.losses] = (
                version,
                family.likelihoods(node.learner, shard, clients) if len(clients) else [],
            )
        yield from _cached[node.losses][1]

    def nobody(self) -> Likelihood:
        size = len(self.family["levels"])
        return Gaussian.of(np.empty((0, 1, size)), np.empty((0, 1)), np.empty(0))


@dataclass(frozen=True)
class MixtureSums(_OnBatches):
    """One iteration of each fit: a "mixture", its centres' "uncertainty", and whether it is "new"."""

    fits: dict[str, dict[str, Any]]

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        misfits = {
            name: models.state.get(f"misfit {name}", np.zeros((len(node.counts), 2))).copy()
            for name in self.fits
        }
        parts = []
        for clients, likelihood in _or_nobody(self, self.batches(node, models)):
            for name, fit in self.fits.items():
                mixture, misfit = Mixture(**fit["mixture"]), misfits[name]
                found = (
                    settled_posterior(likelihood, mixture)
                    if fit["new"]
                    else posterior(likelihood, mixture, misfit[clients])
                )
                misfit[clients] = found.misfit
                parts.append(
                    _named(name, mixture_sums(found, mixture, fit["uncertainty"], self.family["levels"]))
                )
            parts = [_added(parts)]
        kept = {name: array for name, array in models.state.items() if not name.startswith("misfit ")}
        models.state = kept | {f"misfit {name}": misfit for name, misfit in misfits.items()}
        return _totals(parts)


@dataclass(frozen=True)
class DrawComponents(_OnBatches):
    """A step of each sampler, from its `Proposal`. Those in `own_levels` leave the intercepts out."""

    proposals: dict[str, dict[str, Any]]
    own_levels: list[str]
    step: int

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        state, n, parts = models.state, len(node.counts), []
        chances = uniform(state["keys"], 1000 + self.step)
        for name in self.proposals if self.step == 0 else ():
            state[f"labels {name}"], state[f"weights {name}"] = np.full(n, -1), np.ones(n)
        for clients, likelihood in _or_nobody(self, self.batches(node, models)):
            for name, proposal in self.proposals.items():
                labels, weights = (np.array(state[f"{kind} {name}"]) for kind in ("labels", "weights"))
                used = likelihood
                if name in self.own_levels and isinstance(likelihood, Gaussian):
                    used = likelihood.without_level()
                labels[clients], weights[clients], sums = draw_components(
                    used, Proposal(**proposal), labels[clients], weights[clients], chances[clients]
                )
                state[f"labels {name}"], state[f"weights {name}"] = labels, weights
                parts.append(_named(name, sums))
        return _totals(parts)


@dataclass(frozen=True)
class Agreement(_OnBatches):
    """The sums of the test of homogeneity, at the pooled fit."""

    mixture: dict[str, Any]
    whitening: Array

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        mixture, parts = Mixture(**self.mixture), []
        for _, likelihood in _or_nobody(self, self.batches(node, models)):
            found = settled_posterior(likelihood, mixture)
            scores = likelihood.scores(mixture.centres[0]) * (~found.unlike / found.noise)[:, None, None]
            parts.append(agreement_sums(scores, self.whitening))
        return _totals(parts)


@dataclass(frozen=True)
class ClusterCosts(_OnBatches):
    """For each table of centres, the costs at each client's best one. Those unlike `mixture` are left out."""

    mixture: dict[str, Any]
    tables: list[Array]

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        parts = []
        for _, likelihood in _or_nobody(self, self.batches(node, models)):
            usual = ~settled_posterior(likelihood, Mixture(**self.mixture)).unlike
            costs = np.array([likelihood.costs(table).min(axis=1)[usual].sum() for table in self.tables])
            parts.append({"costs": costs, "rows": likelihood.counts[usual].sum()})
        return _totals(parts)


@dataclass(frozen=True)
class Gaps(_OnBatches):
    """The sums of the test for gaps between a mixture's components."""

    mixture: dict[str, Any]
    precision: Array

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        mixture = Mixture(**self.mixture)
        return _totals(
            {"gaps": gap_sums(settled_posterior(likelihood, mixture), mixture, self.precision)}
            for _, likelihood in _or_nobody(self, self.batches(node, models))
        )


@dataclass(frozen=True)
class Conclude(_OnBatches):
    """Each client takes its posterior mean as its model, and sends the rest of its `beliefs`."""

    mixture: dict[str, Any]
    coupled_spread: Array
    uncertainty: Array
    covariance: str | None

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        mixture, n = Mixture(**self.mixture), len(node.counts)
        settings = mixture, self.coupled_spread, self.uncertainty
        blank = Gaussian.of(np.zeros((1, 1, mixture.centres.shape[1])), np.zeros((1, 1)), np.zeros(1))
        prior = beliefs(blank, *settings, np.zeros(1, bool), self.covariance)
        lines = {name: np.repeat(line, n, axis=0) for name, line in prior.items()}
        for clients, likelihood in self.batches(node, models):
            for name, values in beliefs(
                likelihood, *settings, models.state["wild"][clients], self.covariance
            ).items():
                lines[name][clients] = values
        models.parameters = self.family["origin"] + self.family["units"] * lines.pop("means")
        models.state = {name: models.state[name] for name in ("keys", "wild")}
        _cached.pop(node.losses, None)
        return {name: Each(values) for name, values in lines.items()}


def _or_nobody(
    operation: _OnBatches, batches: Iterator[tuple[Array, Likelihood]]
) -> Iterator[tuple[Array, Likelihood]]:
    """A node on which nobody takes part still sends sums of the right shapes."""
    yield next(batches, (np.empty(0, int), operation.nobody()))
    yield from batches


def _named(name: str, sums: dict[str, Array]) -> dict[str, Array]:
    return {f"{name}/{key}": value for key, value in sums.items()}


def _added(parts: Iterable[dict[str, Array]]) -> dict[str, Array]:
    totals: dict[str, Array] = {}
    for part in parts:
        for name, value in part.items():
            totals[name] = totals.get(name, 0.0) + value
    return totals


def _totals(parts: Iterable[dict[str, Array]]) -> dict[str, Reduction]:
    return {name: Total(np.asarray(value)) for name, value in _added(parts).items()}
