"""Ditto (Li et al. 2021): each client minimises its loss + strength / 2 ||w - global model||^2."""

from fedgtv.evaluation.tuning import Dial, tuned
from fedgtv.federation.clients import Trainer
from fedgtv.federation.node import Scope
from fedgtv.federation.rounds import Models
from fedgtv.methods.base import Fit, Stages, alone, averaged, pooled, together, typical_curvature


def ditto(trainer: Trainer) -> Fit:
    unit = typical_curvature(trainer)
    strengths = [float(f"{unit * 10 ** (level / 2):.2g}") for level in range(-10, 9)]
    anchors: dict[Scope, Models] = {}

    def train(inner: Trainer, strength: float) -> Stages:
        # The personal models never feed back into the global one, so that can be finished first.
        if inner.scope not in anchors:
            anchors[inner.scope] = _global_model(inner)
        return alone(inner, anchors[inner.scope], strength)

    return tuned(trainer, train, strength=Dial(strengths, strengths[10], patience=3))


def _global_model(trainer: Trainer) -> Models:
    if not trainer.learner.parametric:
        return averaged(trainer, trainer.initial(), together(trainer), 1)
    *_, last = pooled(trainer, together(trainer))
    return last.models
