"""The report's account of how clients differ: the verdict, the counts of clusters and the coefficients."""

from typing import Any

import numpy as np

from fedgtv.evaluation.results import Results
from fedgtv.evaluation.terms import Terms
from fedgtv.methods.gtvmin.evidence.stored import StoredMixture

MOST_TERMS, MOST_CLUSTERS = 40, 8
VERDICTS = {
    "shared": "One model fits all clients.",
    "clusters": "The clients fall into clusters.",
    "continuum": "The clients differ, but in no clear groups.",
    "undecided": "The data do not settle how the clients differ.",
}
KINDS = ("shared", "by cluster", "personal")


def structure(results: Results) -> dict[str, Any] | None:
    """None for a run that did not look into it."""
    selection, verdict = results.summary.get("selection") or {}, results.summary.get("structure")
    if not verdict or not (selection.get("learner") or selection.get("graph")):
        return None
    stored = StoredMixture.of(results)
    return {
        "verdict": VERDICTS[verdict],
        "reason": selection.get("reason"),
        "counts": selection.get("clusters_tried") or [],
        "on_training_rows": stored is not None,
        "table": _coefficients(results, stored) if stored else None,
    }


def _coefficients(results: Results, stored: StoredMixture) -> dict[str, Any]:
    """A line for each term: its kind, its mean and deviation over clients, and its value in each cluster."""
    arrays, outputs = results.arrays, stored.record["outputs"]
    size = arrays["parameters"].shape[1]
    terms = Terms.of(results.encoding, size, outputs) if outputs else Terms.unnamed(size)
    usual = ~arrays["unlike"] if not arrays["unlike"].all() else slice(None)
    estimates, labels = terms.estimates(arrays["parameters"][usual]), arrays["memberships"].argmax(axis=1)
    sizes = np.bincount(labels[usual], minlength=arrays["memberships"].shape[1])
    shown = min(len(sizes), MOST_CLUSTERS) if len(sizes) > 1 else 0
    centres = (
        terms.estimates(stored.restored(arrays["centres"][:shown]))
        if shown
        else np.empty((0, len(terms.names)))
    )
    personal = np.append(stored.record["personal"], np.zeros(len(terms.names) - size, bool))
    apart = "by cluster" if shown else "personal"  # a continuum's components are no clusters
    kinds = np.where(
        personal, "personal", np.where(stored.differ_by_cluster(terms.matrix), apart, "shared")
    ).tolist()
    lines = [
        {"name": name, "kind": kind, "mean": mean, "deviation": deviation, "clusters": values}
        for name, kind, mean, deviation, values in zip(
            terms.names, kinds, estimates.mean(axis=0), estimates.std(axis=0), centres.T.tolist(), strict=True
        )
    ]
    if len(lines) > MOST_TERMS:
        lines.sort(key=lambda line: -KINDS.index(line["kind"]))
    return {
        "lines": lines[:MOST_TERMS],
        "terms": len(lines),
        "totals": {kind: kinds.count(kind) for kind in KINDS if kind in kinds},
        "sizes": sizes[:shown].tolist(),
        "clusters": len(sizes),
    }
