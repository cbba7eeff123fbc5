"""Local training: no client learns from another."""

from fedgtv.baselines.base import Fit, alone
from fedgtv.baselines.tuning import tuned
from fedgtv.federation.trainer import Trainer


def local(trainer: Trainer) -> Fit:
    return tuned(trainer, lambda inner: alone(inner, inner.initial()))
