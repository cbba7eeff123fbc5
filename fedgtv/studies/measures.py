"""The columns of a study's table, and what plots call them."""

from typing import NamedTuple


class Measure(NamedTuple):
    """`kind` is "share" for a figure of at most 1, and "size" for one that spans orders of magnitude."""

    label: str
    kind: str
    meaning: str = ""


# In the order of the table's columns. "{score}" stands for the study's own, such as "held-out accuracy".
MEASURES = {
    "score": Measure("{score}", "score", "The mean over all clients' rows."),
    "worst_decile": Measure(
        "{score}, worst tenth", "score", "The mean over the tenth of the clients that are served worst."
    ),
    "loss": Measure("loss", "size"),
    "parameter_error": Measure(
        "parameter error", "size", "The mean squared distance from the true parameters. Lower is better."
    ),
    "ari": Measure(
        "ARI",
        "share",
        "The adjusted Rand index is 1 when the true clusters are found exactly, and about 0 for a guess.",
    ),
    "nmi": Measure("NMI", "share"),
    "plain_ari": Measure("ARI, groups ignored", "share"),
    "min_balance": Measure(
        "lowest balance",
        "share",
        "A cluster's balance is its smallest group's count over its largest. At 0, a cluster lacks a group.",
    ),
    "mean_balance": Measure("mean balance", "share"),
    "plain_min_balance": Measure("lowest balance, groups ignored", "share"),
    "clusters_found": Measure("clusters found", "count"),
    "wrong_share": Measure("share of wrong edges", "share"),
    "alpha_used": Measure("alpha used", "size"),
    "converged": Measure("share of runs that converged", "share"),
    "lambda2": Measure("lowest lambda2", "size"),
    "boundary": Measure("boundary weight", "size"),
    "deviation": Measure(
        "observed deviation",
        "size",
        "The squared distance of the models from their cluster's mean, summed over all clusters. The GTVMin "
        "theorem keeps it below both bounds. A bound has a gap where it is infinite or does not apply.",
    ),
    "sharp_bound": Measure("sharp bound", "size"),
    "bound": Measure("published bound", "size"),
    "rounds": Measure("rounds", "size", "Exchanges of messages, tuning and graph learning included."),
    "bytes": Measure("bytes sent", "size", "The clients' traffic, tuning and graph learning included."),
}

OPTION_NAMES = {
    "data.n_clients": "clients",
    "data.n_clusters": "true clusters",
    "data.n_features": "features",
    "data.n_rows": "rows per client",
    "data.separation": "cluster separation",
    "data.spread": "spread within a cluster",
    "graph.wrong_share": "share of wrong edges",
    "graph.degree": "mean degree",
    "clustering.slack": "slack",
    "n_clusters": "clusters asked for",
}
