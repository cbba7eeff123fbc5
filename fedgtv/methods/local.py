"""Local training: no client learns from another."""

from fedgtv.evaluation.tuning import tuned
from fedgtv.federation.clients import Trainer
from fedgtv.methods.base import Fit, alone


def local(trainer: Trainer) -> Fit:
    return tuned(trainer, lambda inner: alone(inner, inner.initial()))
