"""Node side: the sums over clients from which the coordinator updates a mixture."""

import numpy as np

from fedgtv.arrays import Array
from fedgtv.methods.gtvmin.evidence.likelihoods import squares
from fedgtv.methods.gtvmin.evidence.posterior import Mixture, Posterior, by_component, student

# The priors of the clients' noise variances that are compared: degrees of freedom, and factors on the level.
NOISE_DOFS = 2.0 ** np.arange(1, 7)
NOISE_FACTORS = np.array([1, 0.9, 0.75, 0.55, 0.35, 0.15, 0.05])


def mixture_sums(found: Posterior, mixture: Mixture, uncertainty: Array, levels: Array) -> dict[str, Array]:
    """`uncertainty` (components, size, size) is the centres' posterior covariance."""
    count, size = mixture.centres.shape
    roots = np.sqrt(found.weights)
    B, g = found.B * roots[:, None, None], found.g * roots[:, None]
    curvatures, slopes = np.zeros((count, size, size)), np.zeros((count, size))
    absorbed = np.zeros(mixture.spread.shape)  # the part of the curvature that fitting the centres uses up
    for component, lines in enumerate(by_component(found.components, count)):
        rows = B[lines].reshape(-1, size)
        curvatures[component], slopes[component] = rows.T @ rows, roots[lines] @ g[lines]
        if mixture.spread.any():
            own = found.B[lines]
            leverage = (rows @ uncertainty[component]).reshape(own.shape) @ own.transpose(0, 2, 1)
            moved = (leverage @ own).reshape(rows.shape)
            absorbed += np.einsum("ri,ri->i", rows, moved) if absorbed.ndim == 1 else rows.T @ moved
    sums = {
        "log_likelihood": found.log_likelihood.sum(),
        "sizes": np.bincount(found.components, found.weights, count),
        "curvatures": curvatures,
        "slopes": slopes,
        "scatter": squares(g.T) if absorbed.ndim == 1 else g.T @ g,
        "absorbed": absorbed,
        "unlike": found.unlike.sum(),
    }
    if absorbed.ndim == 1 and mixture.spread.any():
        sums["information"] = np.array([_information(found, mixture.spread, g) for g in (levels, ~levels)])
    if mixture.noise is not None:
        usual, (rss, dof) = found.misfit[~found.unlike], found.misfit[found.unlike].T
        sums["misfit"] = (1 / mixture.client_noise(usual)) @ usual
        sums["noise_fits"] = _noise_fits(usual, mixture.noise)
        sums["log_noise_of_unlike"] = np.log((rss + mixture.noise) / (dof + 1)).sum()
    return sums


def _noise_fits(misfit: Array, noise: float) -> Array:
    """The residuals' log density under each of `NOISE_DOFS` and `NOISE_FACTORS`."""
    rss, dof = misfit.T
    return student(rss, dof, noise * NOISE_FACTORS[:, None], NOISE_DOFS[:, None, None]).sum(axis=2)


def _information(found: Posterior, spread: Array, group: Array) -> float:
    """Twice the Fisher information on the logarithm of a factor on the variances of a group."""
    B = found.B[:, :, group] * np.sqrt(spread[group])
    product = B.transpose(0, 2, 1) @ B if B.shape[2] < B.shape[1] else B @ B.transpose(0, 2, 1)
    return float(found.weights @ squares(product).sum(axis=1))
