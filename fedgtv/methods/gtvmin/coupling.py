"""What a graph learner hands to the final GTVMin solve."""

from dataclasses import dataclass, field
from typing import Any

from scipy import sparse

from fedgtv.arrays import Array


@dataclass(frozen=True)
class Coupling:
    """The graph and the weights of the GTVMin objective, and what was found out while choosing them.

    Attributes
    ----------
    penalty_weights, client_weights, ridge
        None leaves the run's own in place.
    start
        A handle to the models from which the solve starts.
    memberships
        (clients, clusters) probabilities.
    structure
        "shared", "clusters", "continuum" or "undecided".
    counts
        A line for each count of clusters tried, with "clusters" and with "log_evidence", "loss" or both.
    record, arrays
        They go into the run folder: `record` as `summary["selection"]`.
    """

    graph: sparse.csr_array
    alpha: float
    penalty_weights: Array | None = None
    client_weights: Array | None = None
    ridge: float | None = None
    start: Any = None
    memberships: Array | None = None
    structure: str = "undecided"
    counts: list[dict[str, Any]] = field(default_factory=list)
    record: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
