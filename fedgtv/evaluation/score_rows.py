"""A node's side of scoring."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from fedgtv.arrays import Array
from fedgtv.data.targets import Target
from fedgtv.evaluation.metrics import METRICS, Predictions, choose_metrics
from fedgtv.federation.local import LocalClients, LocalModels
from fedgtv.federation.messages import Payload
from fedgtv.federation.operation import Operation
from fedgtv.federation.operations import Evaluate
from fedgtv.federation.replies import Each, Reduction, Total
from fedgtv.models.outputs import outputs_on


@dataclass(frozen=True)
class ScoreRows(Operation):
    """What `Evaluate` gives, the node's rows of each class, and for each metric what `summarise` needs."""

    rows: str
    metrics: list[str]
    target: Payload

    measures = True

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        reply, rows = Evaluate(self.rows).run(node, models), node.rows(self.rows)
        shape = () if node.schema.task == "regression" else (node.schema.n_classes,)
        if shape:
            reply["classes"] = Total(np.bincount(rows.y[rows.y >= 0].astype(int), minlength=shape[0]))
        if not self.metrics:
            return reply
        outputs = np.empty((0, *shape))
        if len(rows.y):
            outputs = outputs_on(node.learner, node.losses, models.parameters, rows).astype(float)
            outputs = probabilities(outputs[:, : shape[0]]) if shape else outputs
        seen = Predictions(rows, outputs, Target(**self.target))
        known = METRICS | {
            one.name: one for one in choose_metrics(node.plan.options.metrics, node.schema.task)
        }
        for name in self.metrics:
            sums = np.nan_to_num(known[name].sums(seen))
            values = known[name].value(sums)
            reply[f"each {name}"] = Each(np.column_stack([np.nan_to_num(values), np.isfinite(values)]))
            reply[f"total {name}"] = Total(sums.sum(axis=0))
        return reply


def probabilities(scores: Array) -> Array:
    """Estimators and some NumPy models give probabilities already."""
    given = (scores >= 0).all(axis=1) & (np.abs(scores.sum(axis=1) - 1) < 1e-9)
    return np.where(given[:, None], scores, softmax(scores, axis=1))
