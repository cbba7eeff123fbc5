"""One model for everybody: the fit to all rows, as if they were in one place."""

from fedgtv.baselines.base import Fit, pooled, together
from fedgtv.baselines.tuning import tuned
from fedgtv.federation.trainer import Trainer


def global_model(trainer: Trainer) -> Fit:
    return tuned(trainer, lambda inner: pooled(inner, together(inner)), staged=not trainer.learner.convex)
