"""The fit to the rows of each true cluster: what a method that finds the clusters can hope for."""

import pandas as pd

from fedgtv.evaluation.tuning import tuned
from fedgtv.federation.clients import Trainer
from fedgtv.methods.base import Fit, clustered


def oracle(trainer: Trainer) -> Fit:
    labels = pd.factorize(trainer.federation.roster.true_clusters, use_na_sentinel=False)[0]
    return tuned(trainer, lambda inner: clustered(inner, labels), staged=not trainer.learner.convex)
