"""How epsilon is shared among a run's releases, and what they add up to."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from fedgtv.config.privacy.settings import Privacy


@dataclass(frozen=True)
class Budget:
    """`allowed` says how often a client may release a "representation", a "gradient" and a "score".

    Gaussian mechanisms with noise multipliers z_k compose exactly to one with 1 / z^2 = sum 1 / z_k^2.
    That sum is what the shares divide.
    """

    privacy: Privacy
    allowed: Mapping[str, int]

    @cached_property
    def multipliers(self) -> dict[str, float]:
        """For each kind of release, the noise's standard deviation over the sensitivity."""
        import dp_accounting  # optional, and slow to import

        privacy = self.privacy
        # The margin is for the library's root finding, which may land on either side.
        whole = dp_accounting.get_sigma_gaussian(privacy.epsilon, privacy.delta) * (1 + 1e-8)
        graph = privacy.graph_share if self.allowed["representation"] else 0.0
        shares = {"representation": graph, "score": privacy.score_share}
        shares["gradient"] = 1 - sum(shares.values())
        return {kind: whole * (count / shares[kind]) ** 0.5 for kind, count in self.allowed.items() if count}

    def epsilon(self, spent: Mapping[str, int]) -> float:
        """Of these numbers of releases together, at the run's delta."""
        import dp_accounting

        precision = sum(count / self.multipliers[kind] ** 2 for kind, count in spent.items())
        return float(dp_accounting.get_epsilon_gaussian(precision**-0.5, self.privacy.delta))
