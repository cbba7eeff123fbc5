"""From the mixture that the evidence chose to a GTVMin problem with about the same solution.

With client weights rows / noise, penalty weights the inverse of the spread, and a graph that joins each
cluster at random, the GTVMin objective is the negative log posterior, but for the graph's sparsity.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.errors import some
from fedgtv.federation.clients import Clients
from fedgtv.methods.gtvmin.coupling import Coupling
from fedgtv.methods.gtvmin.evidence.comparison import Finding, compare
from fedgtv.methods.gtvmin.evidence.fitting import Estimate
from fedgtv.methods.gtvmin.evidence.operations import Conclude
from fedgtv.methods.gtvmin.evidence.rounds import Rounds
from fedgtv.methods.gtvmin.evidence.sums import NOISE_DOFS, NOISE_FACTORS
from fedgtv.methods.gtvmin.keys import uniform
from fedgtv.methods.gtvmin.membership_graph import membership_graph, sure_clients

SAMPLE = 4000  # clients on which the fits are compared
DEGREE, THIN_DEGREE, MANY_CLIENTS = 16, 8, 20_000
FUSED = 0.01  # what is left between clients that share a parameter, as a share of its standard error
LISTENING = 1e-3  # the pull of the unsure clients on a cluster, as a share of its own rows' pull
MOST_COVARIANCES = 8_000_000  # numbers; past it, only variances are kept
PERSONAL = 0.05  # the share of a parameter's estimate that a typical client's own rows decide


def learn(clients: Clients) -> Coupling:
    """Learn the graph, the weights, alpha and, unless the model is named, the ridge."""
    rounds = Rounds(clients)
    sample = rounds.usable & (uniform(rounds.keys, 999) * rounds.usable.sum() < SAMPLE)
    finding, lines = _learn_from(rounds, sample)
    missed = lines["unlike"] & rounds.usable & ~sample
    if missed.sum() > 1:  # they may be a cluster that the sample lacks
        finding, lines = _learn_from(
            rounds, sample | missed & (uniform(rounds.keys, 998) * missed.sum() < SAMPLE)
        )
    return _coupling(rounds, finding, lines)


def _learn_from(rounds: Rounds, sample: Array) -> tuple[Finding, dict[str, Array]]:
    rounds.choose(sample)
    finding = compare(rounds)
    if sample.sum() < rounds.usable.sum():
        rounds.choose(rounds.usable)
        finding = replace(finding, estimate=rounds.fit([finding.estimate], 1)[0])
    estimate, n = finding.estimate, len(sample)
    covariance = "full" if n * rounds.family.size**2 <= MOST_COVARIANCES else "diagonal"
    rounds.choose(np.ones(n, bool))
    sent = vars(estimate.mixture), coupled_spread(estimate), estimate.uncertainty
    lines = rounds.ask(Conclude, *sent, covariance if estimate.mixture.spread.any() else None)
    if lines["unlike"][rounds.usable].all():  # there are no others to be unlike
        lines["unlike"], lines["looseness"] = rounds.wild, np.where(rounds.wild, lines["looseness"], 1.0)
    order = np.argsort(
        -np.bincount(lines["memberships"].argmax(axis=1), minlength=estimate.count), kind="stable"
    )
    mixture = replace(
        estimate.mixture, centres=estimate.mixture.centres[order], shares=estimate.mixture.shares[order]
    )
    largest_first = replace(estimate, mixture=mixture, uncertainty=estimate.uncertainty[order])
    return replace(finding, estimate=largest_first), lines | {"memberships": lines["memberships"][:, order]}


def coupled_spread(estimate: Estimate) -> Array:
    """The spread, plus so little that clients who share a parameter are as good as fused."""
    spread, n = estimate.mixture.spread, max(float(estimate.sums["sizes"].sum()), 1.0)
    curvature = np.einsum("kii->i", estimate.sums["curvatures"]) / n
    least = FUSED / np.sqrt(n / estimate.count) / np.maximum(curvature, 1e-3 * curvature.max() + 1e-6)
    return spread + (least if spread.ndim == 1 else np.diag(least))


def _coupling(rounds: Rounds, finding: Finding, lines: dict[str, Array]) -> Coupling:
    clients, family, estimate = rounds.clients, rounds.family, finding.estimate
    mixture, spread, counts = estimate.mixture, coupled_spread(estimate), clients.counts
    heard = lines["noise"] > 0  # a lost client's lines are zeros
    memberships = np.where(heard[:, None], lines["memberships"], mixture.shares)
    noise, looseness = (np.where(heard, lines[name], 1.0) for name in ("noise", "looseness"))
    sure = sure_clients(memberships, rounds.usable & heard & ~lines["unlike"])
    precision = 1 / spread if spread.ndim == 1 else np.linalg.inv(spread)
    diagonal = precision if spread.ndim == 1 else np.diag(precision)

    curvature = np.einsum("kii->i", estimate.sums["curvatures"])
    tiny = LISTENING * min(1.0, curvature.sum() / (diagonal.sum() * max((~sure).sum(), 1))) or LISTENING
    degree = DEGREE if mixture.spread.any() and len(sure) < MANY_CLIENTS else THIN_DEGREE
    graph = membership_graph(memberships, sure, rounds.keys, degree, tiny / looseness)
    row_weights = family.factor * np.maximum(counts, 1) / noise
    weights = row_weights * np.where(sure, 1, tiny)
    # The scale is free, so the weights are made to read well and alpha takes what is left.
    weight_unit = float(weights[sure].mean() if sure.any() else weights.mean())
    metric = precision / (family.units**2 if spread.ndim == 1 else np.outer(family.units, family.units))
    metric_unit = float(np.exp(np.log(diagonal / family.units**2).mean()))
    ridge = (
        _prior_precision(estimate, family.penalised) / (2 * weights.sum())
        if clients.plan.model is None
        else None
    )

    grouped = estimate.count > 1 and finding.structure != "continuum"
    arrays: dict[str, Array] = {name: lines[name] for name in ("misfit", "covariances") if name in lines}
    arrays |= {"centres": mixture.centres, "shares": mixture.shares, "spread": mixture.spread}
    arrays |= {"coupled_spread": spread, "uncertainty": estimate.uncertainty, "unlike": lines["unlike"]}
    arrays |= {"origin": family.origin, "units": family.units} | (
        {} if grouped else {"components": memberships}
    )
    arrays["row_weights"] = np.where(lines["unlike"], weights, row_weights) / weight_unit
    record = {
        "learner": "evidence",
        "shaped": finding.shaped,
        "reason": finding.reason,
        "noise": mixture.noise,
        "noise_dof": mixture.noise_dof,
        "factor": family.factor,
        "scaling": scaling.to_dict() if (scaling := getattr(clients.learner, "row_scaling", None)) else None,
        "outputs": getattr(clients.learner, "n_outputs", None),
        "personal": _personal(estimate),
        **_noise_for_intervals(estimate),
    }
    return Coupling(
        graph,
        metric_unit / (2 * weight_unit),
        (metric + metric.T) / (2 * metric_unit),
        weights / weight_unit,
        ridge,
        rounds.models,
        memberships if grouped else np.ones((len(sure), 1)),
        finding.structure,
        finding.counts,
        record,
        arrays,
        _notes(clients, finding, lines["unlike"], rounds.wild, heard & (counts > 0) & ~sure),
    )


def _prior_precision(estimate: Estimate, penalised: Array) -> float:
    """Of all centres together. A ridge shrinks each client's own part too, so the spread limits it."""
    spread, n = estimate.mixture.spread, max(float(estimate.sums["sizes"].sum()), 1.0)
    variances = spread[penalised] if spread.ndim == 1 else np.linalg.eigvalsh(spread[penalised][:, penalised])
    return 1 / (estimate.variance / estimate.count + variances.max(initial=0) / (PERSONAL * n))


def _noise_for_intervals(estimate: Estimate) -> dict[str, Any]:
    """The prior of the noise levels that fits best, which may have heavier tails than the weights' has."""
    if estimate.mixture.noise is None:
        return {}
    line, column = np.unravel_index(estimate.sums["noise_fits"].argmax(), estimate.sums["noise_fits"].shape)
    return {
        "interval_noise": [estimate.mixture.noise * float(NOISE_FACTORS[column]), float(NOISE_DOFS[line])]
    }


def _personal(estimate: Estimate) -> list[bool]:
    """For each parameter, whether a typical client's own rows have a say in it."""
    mixture, sums = estimate.mixture, estimate.sums
    spread = mixture.spread if mixture.spread.ndim == 1 else np.diag(mixture.spread)
    own = spread * np.einsum("kii->i", sums["curvatures"]) / max(sums["sizes"].sum(), 1)
    by_chance = min(2 * np.sqrt(2 / max(sums["sizes"].sum(), 1)), 0.5)
    return (own > max(PERSONAL, by_chance)).tolist()


def _notes(clients: Clients, finding: Finding, unlike: Array, wild: Array, listening: Array) -> list[str]:
    verdict = {
        "shared": "One model fits all clients",
        "clusters": f"The clients fall into {finding.estimate.count} clusters",
        "continuum": "The clients differ, but in no clear groups",
        "undecided": "How the clients differ is undecided",
    }[finding.structure]
    notes = [f"{verdict}: {finding.reason}."]
    causes = {
        "a feature far larger than the others' have": wild,
        "rows unlike all the others'": unlike & ~wild,
    }
    for cause, marked in causes.items():
        if marked.any():
            names = some(clients.roster.ids[client] for client in np.flatnonzero(marked))
            notes.append(f"Client {names} has {cause}, so it has no say in their models. Check its data.")
    if unsure := int((listening & ~unlike).sum()):
        notes.append(f"Clients unsure of their cluster: {unsure:,}. Each listens to every plausible one.")
    return notes
