"""Fitting one shared model, a continuum and mixtures, and deciding between them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.methods.gtvmin.evidence.counts import LOGIT_NOISE, Tree, neighbours, starting_spread
from fedgtv.methods.gtvmin.evidence.fitting import LEAST_NOISE, Estimate
from fedgtv.methods.gtvmin.evidence.operations import Agreement, ClusterCosts, Gaps
from fedgtv.methods.gtvmin.evidence.posterior import Mixture
from fedgtv.methods.gtvmin.evidence.rounds import Rounds
from fedgtv.methods.gtvmin.evidence.search import Prior, Sampler
from fedgtv.methods.gtvmin.evidence.spread import orientation_cost
from fedgtv.methods.gtvmin.evidence.structure import agreement_p_value
from fedgtv.methods.gtvmin.evidence.sums import NOISE_DOFS, NOISE_FACTORS

SOME, STRONG = np.log(10), np.log(100)  # differences in the log evidence
OVERWHELMING = 0.25  # for each row: more than a wrong model of the noise could gain
SHAPED = 0.5  # for each client: what a mixture must gain on a continuum that is far from Gaussian
# Heavy tails in the rows pass for unequal noise levels, so those too must gain this much for each client.
UNEQUAL_NOISE = 0.5
# p-values of the test of homogeneity: it confirms the evidence, leaves it in doubt, or overrules it.
CONFIRMS, DOUBTS, OVERRULES = 0.01, 0.05, 0.001
MOST_FULL = 64  # parameters with a full covariance
MOST_MOVES = 6  # from one count of clusters to the next


@dataclass(frozen=True)
class Spreads:
    """The same components fitted with no spread, a diagonal one and, if they are few enough, a full one."""

    none: Estimate
    diagonal: Estimate
    full: Estimate | None = None

    @property
    def gain(self) -> float:
        """In the log evidence, from having a spread."""
        best = self.diagonal.log_evidence
        if full := self.full:
            sums = full.sums["curvatures"].sum(axis=0), full.sums["sizes"].sum()
            best = max(best, full.log_evidence - orientation_cost(full.mixture.spread, *sums))
        return best - self.none.log_evidence

    @property
    def log_evidence(self) -> float:
        return self.none.log_evidence + max(self.gain, 0)

    def averaged(self) -> Estimate:
        """The mean of the two spreads predicts better than either, unless one is far ahead."""
        if not self.full or self.full.count != self.diagonal.count:
            return self.diagonal
        lead = (self.full.log_evidence - self.diagonal.log_evidence) / (1 + self.full.sums["sizes"].sum() / 5)
        share, one, other = (1 + np.tanh(lead / 2)) / 2, self.diagonal.mixture, self.full.mixture
        if share < 0.1:
            return self.diagonal
        better = self.full if lead > 0 else self.diagonal
        spread = (1 - share) * np.diag(one.spread) + share * other.spread
        noise = one.noise and other.noise and (1 - share) * one.noise + share * other.noise
        return replace(better, mixture=replace(better.mixture, spread=spread, noise=noise))

    def best(self) -> Estimate:
        return self.averaged() if self.gain > SOME else self.none


@dataclass(frozen=True)
class Finding:
    """`reason` says what decided `structure`. `shaped` marks a continuum that no one Gaussian describes."""

    estimate: Estimate
    structure: str
    reason: str
    counts: list[dict[str, Any]]
    shaped: bool = False


def compare(rounds: Rounds) -> Finding:
    family, n = rounds.family, len(rounds.counts)
    noise, dof = (1.0, float(NOISE_DOFS[-1])) if family.has_noise else (None, None)
    origin = Mixture(np.zeros((1, family.size)), np.ones(1), np.zeros(family.size), noise, dof, True)
    (pooled,) = rounds.fit([Estimate.starting_at(origin)], 2 if family.exact else 30)
    if n < 2:
        (pooled,) = rounds.fit([pooled])  # no later fit will settle its noise level
        return Finding(pooled, "undecided", "only one client has rows to learn from", [])
    single = _fit_spreads(rounds, pooled, starting_spread(family, pooled.mixture.noise))
    single, mixtures, losses = _fit_mixtures(rounds, single)
    evidence = {1: single.log_evidence} | {count: one.log_evidence for count, one in mixtures.items()}
    count = _fewest(evidence)
    several: Spreads | None = None
    if count > 1:
        several = _fit_spreads(rounds, mixtures[count], mixtures[count].mixture.spread)
        evidence[count] = max(several.log_evidence, evidence[count])
    table = [
        {
            "clusters": count,
            "log_evidence": evidence[count] - single.none.log_evidence,
            "loss": losses.get(count),
        }
        for count in sorted(evidence)
    ]
    return replace(_decide(rounds, single, several), counts=table)


def _decide(rounds: Rounds, single: Spreads, several: Spreads | None) -> Finding:
    def finding(estimate: Estimate, structure: str, reason: str, shaped: bool = False) -> Finding:
        if structure == "shared" and (unlike := estimate.sums["unlike"]) > n / 4:
            structure, reason = "undecided", f"{unlike:.0f} of {n} clients are unlike the rest"
        return Finding(_with_noise_levels(rounds, estimate), structure, reason, [], shaped)

    n, rows = len(rounds.counts), rounds.counts.sum()
    gain = several.log_evidence - single.none.log_evidence if several else single.gain
    differ = f"the log evidence that clients differ is {gain:+,.1f}"
    # The test leaves out the clients that the pooled fit cannot explain, so it is blind to a cluster of them.
    blind = several and single.none.sums["unlike"] > several.best().sums["unlike"] + 1
    p = _agreement(rounds, single.none) if gain < max(OVERWHELMING * rows, SOME) and not blind else None
    if p is not None:
        test = f"a test of homogeneity that assumes no form for the noise gives p = {p:.1g}"
        if gain > SOME and p > DOUBTS:
            return finding(single.none, "shared", f"{differ}, but {test}")
        if p < OVERRULES if gain <= SOME else p > CONFIRMS and not several:
            return finding(single.averaged(), "undecided", f"{differ}, but {test}")
    if gain <= SOME:
        if rows < 2 * rounds.family.size:
            return finding(single.none, "undecided", f"{rows} rows are too few to tell")
        if rows == n:
            return finding(
                single.none, "undecided", f"{differ}, and one row each cannot tell levels from noise"
            )
        return finding(single.none, "shared", f"{differ}, where {SOME:.1f} would be needed")
    if several is None or several.best().count == 1:
        if gain < STRONG:
            return finding(single.best(), "undecided", f"{differ}, between {SOME:.1f} and {STRONG:.1f}")
        return finding(single.best(), "continuum", f"{differ}, and no count of clusters adds {STRONG:.1f}")
    lead, mixture = several.log_evidence - single.log_evidence, several.best()
    leads = f"the log evidence for {mixture.count} clusters is {lead:,.1f} above that for one"
    gap = _gap(rounds, mixture)
    if gap > SOME:
        return finding(mixture, "clusters", f"{leads}, and few clients lie between them")
    shaped = lead > SHAPED * n
    if gap > -SOME:
        reason = f"{leads}, but the rows do not show whether there are gaps between them"
        if shaped or gap > 0:
            return finding(mixture, "undecided", reason, shaped)
        return finding(single.best(), "undecided", f"{reason}, and lean against that, so one cluster is kept")
    reason = f"{leads}, but there are no gaps between them"
    return finding(mixture if shaped else single.best(), "continuum", reason, shaped)


def _fit_spreads(rounds: Rounds, start: Estimate, spread: Array) -> Spreads:
    spreads = [0 * spread, spread]
    if 1 < len(spread) <= MOST_FULL:
        spreads.append(np.diag(spread))
    mixtures = (replace(start.mixture, spread=one, binding=False) for one in spreads)
    starts = [replace(start, mixture=mixture, log_evidence=-np.inf) for mixture in mixtures]
    return Spreads(*rounds.fit(starts))


def _fit_mixtures(rounds: Rounds, single: Spreads) -> tuple[Spreads, dict[int, Estimate], dict[int, float]]:
    """The `single` fits, the best mixture for each count, and the training loss of that many cluster models.

    The single fits go on beside the mixtures, so that those do not win by having had more iterations.
    """
    samplers, hard = _samplers(rounds, single)
    rounds.sample(samplers, hard)
    trees, found = [Tree(sampler) for sampler in samplers], dict[int, Estimate]()
    starts = [tree.start(count, single.diagonal) for tree in trees for count in tree.counts()]
    explored = {1}
    for _ in range(MOST_MOVES):
        rival = max([single.log_evidence, *(one.log_evidence for one in found.values())])
        free = [one for one in (single.diagonal, single.full) if one]
        fits = rounds.fit(free + starts, rival=rival)
        single = Spreads(single.none, *fits[: len(free)])
        for one in fits[len(free) :]:
            if one.count > 1 and one.log_evidence > found.get(one.count, one).log_evidence - 1e-9:
                found[one.count] = one
        count = _fewest({1: single.log_evidence} | {count: one.log_evidence for count, one in found.items()})
        if count in explored:
            break
        explored.add(count)
        starts = neighbours(found[count])
    tree = Tree(samplers[0], whole=True)
    tables = {count: tree.centres(count) for count in (1, *found) if count in tree.cuts}
    tables = {count: one.mixture.centres for count, one in found.items()} | tables
    sums = rounds.ask(ClusterCosts, vars(single.diagonal.mixture), list(tables.values()))
    losses = sums["costs"] / (max(float(sums["rows"]), 1) * rounds.family.factor)
    return single, found, dict(zip(tables, losses.tolist(), strict=True))


def _samplers(rounds: Rounds, single: Spreads) -> tuple[list[Sampler], bool]:
    family, counts, pooled, free = rounds.family, rounds.counts, single.none, single.diagonal.mixture
    noise, n, rows = pooled.mixture.noise, len(counts), counts.sum()
    if noise and (unlike := pooled.sums["unlike"]) > 1:  # they may be a small cluster, far from the rest
        noise = max(noise, min(float(np.exp(pooled.sums["log_noise_of_unlike"] / unlike)), 4.0))
    # Whatever the pooled fit leaves unexplained might be a difference between clusters.
    prior = Prior(pooled.mixture.centres[0], free.spread + (noise or LOGIT_NOISE) / family.size, noise)
    samplers = [Sampler(family, prior, n, rows, own_levels=False)]
    level, slopes = free.spread[family.levels].sum(), free.spread[~family.levels].sum()
    if family.exact and free.noise and slopes and level > (free.noise + slopes) / 4 and rows > 2 * n:
        within = Prior(prior.mean, free.spread + (free.noise + slopes) / family.size, free.noise + slopes)
        samplers.append(Sampler(family, within, n, rows - n, own_levels=True))
    typical, varied = np.median(counts), slopes > 2 * (free.noise or LOGIT_NOISE)
    return samplers, bool(typical < family.size < rows / 4 and (typical < 3 or varied))


def _fewest(evidence: dict[int, float]) -> int:
    """The smallest count that no other beats strongly."""
    return min(count for count, value in evidence.items() if value > max(evidence.values()) - STRONG)


def _agreement(rounds: Rounds, pooled: Estimate) -> float | None:
    """The test compares a client's rows with each other, so it needs two of them, and some noise."""
    if (rounds.counts > 1).sum() < len(rounds.counts) / 2 or pooled.mixture.noise == LEAST_NOISE:
        return None
    whitening = np.linalg.cholesky(pooled.uncertainty[0] * rounds.counts.sum())
    return agreement_p_value(rounds.ask(Agreement, vars(pooled.mixture), whitening))


def _gap(rounds: Rounds, estimate: Estimate) -> float:
    """The log likelihood ratio for gaps, less one for each centre, which settles on a chance clump."""
    spread = estimate.mixture.spread
    precision = np.linalg.inv((np.diag(spread) if spread.ndim == 1 else spread) + 1e-12 * np.eye(len(spread)))
    return float(rounds.ask(Gaps, vars(estimate.mixture), precision)["gaps"].max()) - estimate.count


def _with_noise_levels(rounds: Rounds, best: Estimate) -> Estimate:
    """The fit, made again with heavier tails in the prior of the noise levels if those clearly differ."""
    if best.mixture.noise is None:
        return best
    fits = best.sums["noise_fits"]
    line = np.flatnonzero(fits.max(axis=1) >= fits.max() - UNEQUAL_NOISE * len(rounds.counts))[-1]
    if line == len(NOISE_DOFS) - 1:
        return best
    noise = best.mixture.noise * float(NOISE_FACTORS[fits[line].argmax()])
    start = replace(best, mixture=replace(best.mixture, noise=noise, noise_dof=float(NOISE_DOFS[line])))
    if best.count == 1 and not best.mixture.spread.any():
        return rounds.fit([start])[0]
    return _fit_spreads(rounds, start, starting_spread(rounds.family, noise)).best()
