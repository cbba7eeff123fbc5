"""One model for everybody: the fit to all rows, as if they were in one place."""

from fedgtv.evaluation.tuning import tuned
from fedgtv.federation.clients import Trainer
from fedgtv.methods.base import Fit, pooled, together


def global_model(trainer: Trainer) -> Fit:
    return tuned(trainer, lambda inner: pooled(inner, together(inner)), staged=not trainer.learner.convex)
