"""The coupling of a large linear classifier: the evidence proposes, and one held-out fold confirms."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from fedgtv.arrays import Array
from fedgtv.evaluation.paired import DOUBTFUL, paired_z_score
from fedgtv.federation.clients import Clients
from fedgtv.federation.operation import Lookup
from fedgtv.methods.gtvmin.classifiers import findings
from fedgtv.methods.gtvmin.classifiers.cluster_models import ClusterModels, Moments, train
from fedgtv.methods.gtvmin.classifiers.findings import CLEAR, clusters_in_words
from fedgtv.methods.gtvmin.classifiers.linear_operations import Personalise, ValidationLosses
from fedgtv.methods.gtvmin.classifiers.partitions import Partitions, common_refinement
from fedgtv.methods.gtvmin.coupling import Coupling
from fedgtv.models.linear_losses import LinearLearner

RIDGES = (1.0, 0.1, 0.01)  # times the evidence's, which tends to be about ten times too strong
PULLS = (100, 1, 0.1, 0.01, 0.001)  # times a bound on the curvature of a typical client's summed loss
FREE_INTERCEPTS = 0.25  # the precision of a prior under which a client's log odds differ by about 2
TIGHT_DEGREE, LOOSE_DEGREE = 4, 8
MOST_NUMBERS = 10_000_000  # in all the models that are trained side by side


@dataclass(frozen=True)
class Validated:
    """Models trained without the fold, and each client's summed loss on it."""

    models: ClusterModels
    losses: Array

    @property
    def words(self) -> str:
        return clusters_in_words(len(self.models.centres))


def learn_linear(clients: Clients, partitions: Partitions) -> Coupling:
    learner, cuts = cast(LinearLearner, clients.learner), dict(enumerate(partitions.cuts))
    finalists = {0, partitions.likeliest, partitions.second}
    if learner.size * sum(map(partitions.count, cuts)) > MOST_NUMBERS:
        cuts = {place: cuts[place] for place in sorted(finalists)}
    clients.history.phase = "evidence"
    moments = Moments.gather(clients, common_refinement(list(cuts.values())[-2:]))
    curvatures = [moments.of(labels) for labels in cuts.values()]
    fitted = dict(zip(cuts, train(clients, list(cuts.values()), curvatures), strict=True))
    proposed = max(fitted, key=lambda place: fitted[place].log_evidence)

    memberships = {k: _memberships(clients, fitted[k]) for k in sorted(finalists | {proposed})}
    reassigned = {k: replace(fitted[k], labels=shares.argmax(axis=1)) for k, shares in memberships.items()}
    clients.history.phase = "tuning"
    inner = clients.folds(1)[0]
    held_out = clients.counts - inner.counts
    validated = _validate(inner, held_out, moments, reassigned)
    losses = {place: float(one.losses.sum() / held_out.sum()) for place, one in validated.items()}
    winner, reason = _winner(validated, proposed, partitions.likeliest)
    chosen = validated[winner].models
    tight, (slopes, intercepts) = _pulls(inner, held_out, moments, chosen)

    # Under a tight pull any connected graph gives the same models, and fewer edges carry less.
    degree = TIGHT_DEGREE if slopes == tight else LOOSE_DEGREE
    graph, client_weights = findings.graph_and_weights(clients, memberships[winner], degree)
    penalty_weights = np.ones(learner.size)
    penalty_weights[learner.n_features * learner.n_outputs :] = intercepts / slopes
    ridge = None if learner.ridge_is_given else chosen.ridge
    start = clients.with_ridge(ridge).new_models()
    clients.assign(start, chosen.centres, chosen.labels)
    figures = ", ".join(f"{loss:.3g} with {validated[k].words}" for k, loss in losses.items())
    notes = [f"{reason} (validation loss {figures}).", _pull_note(tight, slopes, intercepts)]
    if not learner.ridge_is_given:
        share = chosen.ridge / fitted[winner].ridge
        notes.append(
            f"Of {len(RIDGES)} ridges, {share:.1g} times the evidence's had the lowest validation loss."
        )
    return Coupling(
        graph,
        float(f"{slopes / (2 * clients.counts.mean()):.2g}"),
        penalty_weights=penalty_weights,
        client_weights=client_weights,
        ridge=ridge,
        start=start,
        memberships=memberships[winner],
        structure=findings.structure(chosen.labels, slopes < tight),
        counts=_lines_by_count(fitted, losses),
        record={"learner": "class means", "validation_rows": int(held_out.sum())},
        notes=notes + findings.notes_on_loners(clients, chosen.labels),
    )


def _memberships(clients: Clients, models: ClusterModels) -> Array:
    """Reassign the clients by the likelihood of their rows, each with its own class shares."""
    n, count = len(models.labels), len(models.centres)
    if count == 1:
        return np.ones((n, 1))
    losses = clients.candidate_losses(models.centres, np.tile(np.arange(count), (n, 1)))
    return findings.posterior(losses * clients.counts[:, None], models.labels)


def _validate(
    inner: Clients, held_out: Array, moments: Moments, candidates: dict[int, ClusterModels]
) -> dict[int, Validated]:
    """Each partition with its best ridge. Training starts afresh, since the fitted models saw the fold."""
    learner = cast(LinearLearner, inner.learner)
    curvatures = {count: moments.of(one.labels) for count, one in candidates.items()}
    entries = [
        (count, ridge)
        for count, one in candidates.items()
        for ridge in (
            [learner.ridge]
            if learner.ridge_is_given
            else [float(f"{one.ridge * share:.2g}") for share in RIDGES]
        )
    ]
    counts, ridges = zip(*entries, strict=True)
    trained = train(inner, [candidates[k].labels for k in counts], [curvatures[k] for k in counts], ridges)
    firsts = np.cumsum([0, *(len(one.centres) for one in trained[:-1])])
    sent = Lookup(
        np.vstack([one.centres for one in trained]), np.column_stack([one.labels for one in trained]) + firsts
    )
    losses = inner.run(ValidationLosses(sent))["losses"]
    losses = findings.capped(losses, held_out, inner.schema.n_classes)
    best = {k: int(np.argmin(np.where(np.equal(counts, k), losses.sum(axis=0), np.inf))) for k in candidates}
    return {count: Validated(trained[index], losses[:, index]) for count, index in best.items()}


def _winner(validated: dict[int, Validated], proposed: int, likeliest: int) -> tuple[int, str]:
    """The place of the partition to use, and the reason that decided."""
    # The class means' finding of clusters weighs as much as the evidence; their finding none does not.
    favourite = min((proposed, likeliest or proposed), key=lambda place: validated[place].losses.sum())
    best = min(validated, key=lambda place: validated[place].losses.sum())
    words = validated[favourite].words
    if paired_z_score(validated[best].losses, validated[favourite].losses) > CLEAR:
        return best, f"Validation clearly preferred {validated[best].words} to the proposal of {words}"
    if proposed == likeliest:
        return favourite, f"The class means and the evidence both chose {words}"
    if not likeliest:
        return favourite, f"The evidence chose {words}"
    return favourite, f"The class means and the evidence disagreed, and validation chose {words}"


def _lines_by_count(fitted: dict[int, ClusterModels], losses: dict[int, float]) -> list[dict[str, float]]:
    """Of two partitions with one count, that with the higher evidence has the line."""
    lines: dict[int, dict[str, float]] = {}
    for place, one in sorted(fitted.items(), key=lambda item: item[1].log_evidence):
        line = {"clusters": len(one.centres), "log_evidence": one.log_evidence}
        lines[len(one.centres)] = line | ({"loss": losses[place]} if place in losses else {})
    return [lines[count] for count in sorted(lines)]


def _pulls(
    inner: Clients, held_out: Array, moments: Moments, models: ClusterModels
) -> tuple[float, tuple[float, float]]:
    """The tightest pull, and the pulls on slopes and intercepts that validation prefers.

    Each pull costs one round trip. A looser one must lead by a standard error.
    """
    learner, rows = cast(LinearLearner, inner.learner), inner.counts.mean()
    # A client's largest curvature is that of one row where rows are few, and grows with them beyond.
    unit = learner.link.bound * moments.row_length * (1 + rows / learner.shape[0])
    centres, handle = Lookup(models.centres, models.labels), inner.new_models()

    def validate(slopes: float, intercepts: float) -> Array:
        losses = inner.run(Personalise(centres, slopes, intercepts, models.ridge), handle)["losses"]
        return findings.capped(losses, held_out, inner.schema.n_classes)[:, 0]

    tight, *looser = (unit * share for share in PULLS)
    tried = {(tight, tight): validate(tight, tight)}
    if learner.intercept:
        tried[tight, FREE_INTERCEPTS] = validate(tight, FREE_INTERCEPTS)
    free = paired_z_score(list(tried.values())[-1], tried[tight, tight]) > DOUBTFUL
    for pull in looser:
        pair = pull, min(pull, FREE_INTERCEPTS) if free else pull
        tried[pair] = validate(*pair)
        if paired_z_score(min(tried.values(), key=np.sum), tried[pair]) > DOUBTFUL:
            break
    best = min(tried.values(), key=np.sum)
    return tight, next(pair for pair, losses in tried.items() if paired_z_score(best, losses) <= DOUBTFUL)


def _pull_note(tight: float, slopes: float, intercepts: float) -> str:
    if slopes < tight:
        return "Clients are coupled loosely, since models of their own validated better than their cluster's."
    if intercepts < slopes:
        return "Slopes are coupled tightly and intercepts loosely, which validated better than tying both."
    return "Clients are coupled tightly, since no looser coupling validated better by a standard error."
