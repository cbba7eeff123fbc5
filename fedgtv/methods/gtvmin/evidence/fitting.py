"""Coordinator side: fitting a mixture from the nodes' sums, one round trip an iteration."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import gammaln, xlogy

from fedgtv.arrays import Array
from fedgtv.methods.gtvmin.evidence.families import Family
from fedgtv.methods.gtvmin.evidence.posterior import Mixture
from fedgtv.methods.gtvmin.evidence.spread import update_diagonal, update_full

LEVEL_VARIANCE = 4.0  # the prior of an intercept that the ridge leaves alone
LEAST_NOISE = 1e-8  # relative to the target's variance
LEAST_SIZE = 1.5  # a component with fewer clients is dropped


@dataclass(frozen=True)
class Estimate:
    """A mixture on its way to the evidence's maximum.

    `uncertainty` is the centres' posterior covariance, and `variance` the prior variance of their penalised
    entries, which is what a ridge stands for.
    """

    mixture: Mixture
    uncertainty: Array
    variance: float = 1.0
    log_evidence: float = -np.inf
    progress: float = np.inf
    steps: int = 0
    sums: dict[str, Array] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.mixture.centres)

    @classmethod
    def starting_at(cls, mixture: Mixture, variance: float = 1.0) -> "Estimate":
        count, size = mixture.centres.shape
        return cls(mixture, np.zeros((count, size, size)), variance)


def update(estimate: Estimate, sums: dict[str, Array], family: Family) -> Estimate:
    """One Newton step for the centres, and one fixed-point step for everything else."""
    mixture, penalised = estimate.mixture, family.penalised
    precision = 1 / np.where(penalised, estimate.variance, LEVEL_VARIANCE)
    curvatures, sizes = sums["curvatures"], sums["sizes"] + 1e-9
    uncertainty = np.linalg.inv(curvatures + np.diag(precision))
    slopes = sums["slopes"] - precision * mixture.centres
    steps = (uncertainty @ slopes[:, :, None])[:, :, 0]
    centres = mixture.centres + family.shortened(steps)
    determined = 1 - precision * np.einsum("kii->ki", uncertainty)

    spread, spread_dof = mixture.spread, 0.0
    if spread.any():
        spread, spread_dof = _updated_spread(mixture, sums, family)
    log_evidence = (
        sums["log_likelihood"]
        + (np.linalg.slogdet(uncertainty)[1] + np.log(precision).sum()).sum() / 2
        - (precision * mixture.centres**2).sum() / 2
        + _log_prior_of_sizes(sizes)
        - spread_dof
    )
    kept = sizes >= min(LEAST_SIZE, sizes.max())
    mixture = replace(mixture, centres=centres[kept], shares=sizes[kept] / sizes[kept].sum(), spread=spread)
    if mixture.noise is not None:
        mixture = _with_noise(mixture, sums, determined.sum())
    # A tenth of a parameter at the unit variance keeps the ridge finite where the features explain nothing.
    variance = (np.square(centres[:, penalised]).sum() + 1e-4) / (determined[:, penalised].sum() + 1e-1)
    progress = abs(log_evidence - estimate.log_evidence) + (slopes * steps).sum() / 2
    return Estimate(
        mixture,
        uncertainty[kept],
        float(variance),
        float(log_evidence),
        float(progress) if kept.all() else np.inf,
        estimate.steps + 1,
        sums,
    )


def _updated_spread(mixture: Mixture, sums: dict[str, Array], family: Family) -> tuple[Array, float]:
    curvature = sums["curvatures"].sum(axis=0)
    if mixture.spread.ndim == 2:
        return update_full(mixture.spread, sums["scatter"], curvature - sums["absorbed"])
    left = np.maximum(np.diag(curvature) - sums["absorbed"], 0.01 * np.diag(curvature))
    return update_diagonal(mixture.spread, sums["scatter"], left, sums["information"], family.levels)


def _with_noise(mixture: Mixture, sums: dict[str, Array], determined: float) -> Mixture:
    assert mixture.noise is not None
    rss, dof = sums["misfit"]
    if not dof:  # every client looked unlike the others, so the level was far too low
        return replace(mixture, noise=100 * mixture.noise)
    dof = max(dof - determined / mixture.noise, 0.1 * dof)
    return replace(mixture, noise=max(float(rss / dof), LEAST_NOISE))


def _log_prior_of_sizes(sizes: Array) -> float:
    """What it costs to integrate the shares over a flat Dirichlet prior, rather than to fit them."""
    count, total = len(sizes), sizes.sum()
    integrated = gammaln(count) + gammaln(sizes + 1).sum() - gammaln(total + count)
    return float(integrated - xlogy(sizes, sizes / total).sum())
