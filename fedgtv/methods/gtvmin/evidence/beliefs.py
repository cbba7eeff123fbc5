"""What each client believes about its parameters once the mixture is known. A joining client uses it too."""

from dataclasses import replace

import numpy as np

from fedgtv.arrays import Array
from fedgtv.methods.gtvmin.evidence.likelihoods import Likelihood
from fedgtv.methods.gtvmin.evidence.posterior import (
    Mixture,
    Posterior,
    add_up,
    by_component,
    settled_posterior,
)

LOOSENESS = 10.0 ** np.arange(15)
LOOSENING = np.log(100)  # what a client's log likelihood must gain for it to leave the others' spread
OWN_NOISE_DOF = 1.0


def beliefs(
    likelihood: Likelihood,
    mixture: Mixture,
    coupled_spread: Array,
    uncertainty: Array,
    wild: Array,
    covariance: str | None,
) -> dict[str, Array]:
    """A line for each client.

    A client that is unlike the others, or is marked as `wild`, widens `coupled_spread` by whatever factor
    explains its own rows best: its "looseness". `covariance` is "full", "diagonal" or None.
    """
    found = settled_posterior(likelihood, mixture)
    lines = _lines(found, mixture, uncertainty, covariance)
    lines |= {"unlike": found.unlike | wild, "looseness": np.ones(len(wild))}
    if len(unlike := np.flatnonzero(lines["unlike"])):
        theirs, best = likelihood.take(unlike), np.full(len(unlike), -np.inf)
        for factor in LOOSENESS:
            wide = replace(mixture, spread=factor * coupled_spread, noise_dof=mixture.noise and OWN_NOISE_DOF)
            found = settled_posterior(theirs, wide)
            fit = found.log_likelihood - (LOOSENING if factor > 1 else 0)
            better = fit > best
            best[better], lines["looseness"][unlike[better]] = fit[better], factor
            for name, values in _lines(found, wide, uncertainty, covariance).items():
                lines[name][unlike[better]] = values[better]
    return lines


def _lines(
    found: Posterior, mixture: Mixture, uncertainty: Array, covariance: str | None
) -> dict[str, Array]:
    means = found.means(mixture)
    lines = {"means": means, "memberships": found.memberships, "noise": found.noise, "misfit": found.misfit}
    if covariance:
        lines["covariances"] = _covariances(found, mixture, uncertainty, means, covariance == "full")
    return lines


def _covariances(found: Posterior, mixture: Mixture, uncertainty: Array, means: Array, full: bool) -> Array:
    """What its rows leave of the spread and of the centre's uncertainty, plus the doubt between centres."""

    def product(A: Array, B: Array) -> Array:
        return A.transpose(0, 2, 1) @ B if full else np.einsum("nri,nri->ni", A, B)

    spread = np.diag(mixture.spread) if mixture.spread.ndim == 1 else mixture.spread
    pulled = mixture.times_spread(found.B)
    modes = mixture.centres[found.components] + mixture.times_spread(found.g)
    offsets = (modes - means[found.clients])[:, None]
    pairs = product(offsets, offsets) - product(pulled, pulled)
    for centre, lines in zip(uncertainty, by_component(found.components, len(uncertainty)), strict=True):
        own, moved = pulled[lines], found.B[lines] @ centre
        again = moved @ found.B[lines].transpose(0, 2, 1) @ own
        pairs[lines] += spread + centre if full else np.diag(spread + centre)
        pairs[lines] += product(own, again - moved) - product(moved, own)
    shares = found.memberships[found.clients, found.components].reshape(-1, *[1] * (pairs.ndim - 1))
    return add_up(shares * pairs, found.clients, len(means)).astype(np.float32)
