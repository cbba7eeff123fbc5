"""Federated averaging (McMahan et al. 2017): clients train the shared model, and it becomes their mean."""

from functools import partial

import numpy as np

from fedgtv.evaluation.tuning import Dial, tuned
from fedgtv.federation.clients import Trainer
from fedgtv.federation.rounds import Models
from fedgtv.methods.base import Fit, Stages, averaged, averaging, together, typical_curvature

STEPS = (100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03)  # in units of one over the typical curvature
FIRST_STEP = Dial((0.1, 1.0, 10.0, 100.0), 1.0, patience=1)
MOMENTUM = 0.9  # the coordinator's; it makes up for steps that are small enough not to drift
ROUNDS_PER_STEP = 15
SETTLED = 1e-3  # the share of the model by which a round must move it
CONVEX_PASSES = 3


def fedavg(trainer: Trainer) -> Fit:
    if trainer.learner.convex:
        return tuned(trainer, partial(_with_decay, typical_curvature(trainer)), first_step=FIRST_STEP)
    if trainer.learner.parametric:
        return tuned(trainer, _with_model_settings, passes=Dial((1, 3), 1))
    # Estimators average their predictions, and remember the last mean only through the pull towards it.
    return tuned(trainer, _with_model_settings, strength=Dial((0.0, 0.3, 3.0, 30.0), 3.0, patience=1))


def _with_model_settings(trainer: Trainer, strength: float = 0.0, passes: int = 1) -> Stages:
    return averaging(trainer, together(trainer), trainer.initial(), strength, passes)


def _with_decay(curvature: float, trainer: Trainer, first_step: float) -> Stages:
    """Implicit gradient steps. They must shrink, or the clients' drift keeps it from the pooled fit."""
    models, number = trainer.initial(), 0
    before, passes = models.shared, 1 if trainer.learner.quadratic else CONVEX_PASSES
    for step in STEPS[STEPS.index(first_step) :]:
        for _ in range(ROUNDS_PER_STEP):
            last, number = models.shared, number + 1
            ahead = Models(last + MOMENTUM * (last - before), models.private)
            models = averaged(trainer, ahead, together(trainer), number, curvature / step, passes)
            before = last
            if np.linalg.norm(models.shared[0] - last[0]) <= SETTLED * np.linalg.norm(last[0]):
                break
    yield Fit(models, settings={"rounds": number})
