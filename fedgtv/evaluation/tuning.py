"""The validation that every baseline gets: GTVMin's folds, its loss, and its standard of evidence."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.evaluation.limits import validation_folds
from fedgtv.evaluation.paired import DECISIVE, DOUBTFUL, gain, lead
from fedgtv.federation.clients import Trainer
from fedgtv.methods.base import Fit, Stages

SWEEPS = 2  # over all dials, since the best value of one depends on the others
FINALISTS = 3
FLAT = 1e-3  # losses within this share of each other are not worth another round trip
Setting = dict[str, Any]


@dataclass(frozen=True)
class Dial:
    """A setting's values in order. The search walks both ways until `patience` values fail to help."""

    values: Sequence[Any]
    first: Any
    patience: int = 2


RIDGE = Dial((1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0), 1e-3)
QUADRATIC_RIDGE = Dial((0.0, 1e-4, 1e-3, 1e-2, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0, 1e3, 1e4), 1e-3, 3)


def cluster_counts(trainer: Trainer) -> Dial:
    counts = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64)
    return Dial([count for count in counts if count <= trainer.n_clients], 1, patience=3)


@dataclass(frozen=True)
class Trial:
    """A setting at its best stage, with its validation losses so far, summed by client."""

    setting: Setting
    stage: int
    losses: Array

    @property
    def loss(self) -> float:
        return float(self.losses.sum())


def tuned(trainer: Trainer, train: Callable[..., Stages], *, staged: bool = True, **dials: Dial) -> Fit:
    """Train on all rows with the setting, the ridge and the stopping point that validate best.

    The first fold turns one dial after the other. Later folds repeat only the best few settings.
    `staged` is False where `train` has a single stage, so that without dials there is nothing to validate.
    """
    if trainer.learner.ridge is not None:
        dials["ridge"] = QUADRATIC_RIDGE if trainer.learner.quadratic else RIDGE
    setting, stage = {name: dial.first for name, dial in dials.items()}, None
    if (dials or staged) and (folds := validation_folds(trainer)):
        search = _Search(folds[0], train)
        search.visit(setting)
        for name in [*dials] * SWEEPS:
            search.turn(name, dials[name])
        trials = _finalists(search.trials)
        for fold in folds[1:]:
            if gain(trials[0].losses, trials[-1].losses) < FLAT:
                break
            trials = _finalists([_repeated(fold, train, trial) for trial in trials])
        setting, stage = trials[0].setting, trials[0].stage
    fit = _fit(trainer, train, setting, stage)
    return replace(fit, settings=setting | fit.settings)


@dataclass
class _Search:
    fold: Trainer
    train: Callable[..., Stages]
    trials: list[Trial] = field(default_factory=list)

    def turn(self, name: str, dial: Dial) -> None:
        best = _finalists(self.trials)[0]
        at = dial.values.index(best.setting[name])
        for values in (dial.values[at + 1 :], dial.values[:at][::-1]):
            misses = 0
            for value in values:
                trial = self.visit(best.setting | {name: value})
                if trial.loss < best.loss:
                    best, misses = trial, 0
                elif (misses := misses + 1 + (lead(best.losses, trial.losses) > DECISIVE)) >= dial.patience:
                    break

    def visit(self, setting: Setting) -> Trial:
        """Train until the validation loss stops falling. A network gets one more stage to leave a plateau."""
        if known := [trial for trial in self.trials if trial.setting == setting]:
            return known[0]
        patience, seen = 1 if self.fold.learner.convex else 2, list[Trial]()
        for stage, fit in enumerate(_stages(self.fold, self.train, setting)):
            seen.append(Trial(setting, stage, _losses(self.fold, fit)))
            earlier, latest = seen[:-patience], seen[-patience:]
            if earlier and gain(_lowest(latest).losses, _lowest(earlier).losses) < FLAT:
                break
        self.trials.append(_lowest(seen))
        return self.trials[-1]


def _finalists(trials: list[Trial]) -> list[Trial]:
    """Those not clearly beaten. Within a standard error of the best, the fewest clusters lead."""
    best = _lowest(trials)
    close = [trial for trial in trials if lead(best.losses, trial.losses) <= DOUBTFUL]
    leader = min(close, key=lambda trial: (trial.setting.get("clusters", 1), trial.loss))
    others = [
        trial for trial in trials if trial is not leader and lead(best.losses, trial.losses) <= DECISIVE
    ]
    return [leader, *sorted(others, key=lambda trial: trial.loss)][:FINALISTS]


def _repeated(fold: Trainer, train: Callable[..., Stages], trial: Trial) -> Trial:
    return replace(trial, losses=trial.losses + _losses(fold, _fit(fold, train, trial.setting, trial.stage)))


def _fit(trainer: Trainer, train: Callable[..., Stages], setting: Setting, stage: int | None) -> Fit:
    """The fit at `stage`, or the last one."""
    return deque(islice(_stages(trainer, train, setting), None if stage is None else stage + 1), 1)[0]


def _stages(trainer: Trainer, train: Callable[..., Stages], setting: Setting) -> Stages:
    own = {name: value for name, value in setting.items() if name != "ridge"}
    return train(trainer.with_ridge(setting["ridge"]) if "ridge" in setting else trainer, **own)


def _losses(fold: Trainer, fit: Fit) -> Array:
    return fold.evaluate(fit.models, "validation").loss_sums


def _lowest(trials: list[Trial]) -> Trial:
    return trials[int(np.argmin([trial.loss for trial in trials]))]
