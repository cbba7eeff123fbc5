"""Other methods, trained on the same federation, data and model. docs/baselines.md describes them."""

from collections.abc import Callable, Iterable
from typing import Any

from fedgtv.errors import InputError, unknown
from fedgtv.federation.clients import Trainer
from fedgtv.federation.rounds import Models
from fedgtv.methods import cfl, ditto, fedavg, global_model, ifca, local, oracle
from fedgtv.methods.base import Fit

BASELINES: dict[str, Callable[[Trainer], Fit]] = {
    "local": local.local,
    "global": global_model.global_model,
    "fedavg": fedavg.fedavg,
    "ditto": ditto.ditto,
    "ifca": ifca.ifca,
    "cfl": cfl.cfl,
    "oracle": oracle.oracle,
}
FOR_PREDICTIONS = ("local", "fedavg", "ditto")


def choose_baselines(names: Any, trainer: Trainer) -> list[str]:
    """The baselines' names, checked before any training. "auto" is local training and one shared model."""
    names = names.split(",") if isinstance(names, str) else () if names is None else names
    if not isinstance(names, Iterable):
        raise InputError(f"baselines must be a list of names, such as ['local', 'ifca'], not {names!r}")
    automatic = ["local", "global" if trainer.learner.parametric else "fedavg"]
    chosen: list[str] = []
    for name in filter(None, (str(name).strip().casefold() for name in names)):
        chosen += automatic if name == "auto" else [name]
    for name in chosen:
        if name not in BASELINES:
            raise unknown("baseline", name, BASELINES)
        if objection := _objection(name, trainer):
            raise InputError(f"the baseline {name!r} {objection}")
    return list(dict.fromkeys(chosen))


def _objection(name: str, trainer: Trainer) -> str | None:
    if not trainer.learner.parametric and name not in FOR_PREDICTIONS:
        return (
            "fits one model to several clients' rows, which a scikit-learn estimator cannot do without "
            f"moving them; choose from {', '.join(FOR_PREDICTIONS)}"
        )
    if name == "oracle" and trainer.federation.roster.true_clusters is None:
        return "needs the true clusters, and these data have none"
    if name == "cfl" and trainer.n_clients > cfl.MOST_CLIENTS:
        return (
            f"compares all pairs, so it takes at most {cfl.MOST_CLIENTS:,} clients, not {trainer.n_clients:,}"
        )
    return None


def train_baseline(name: str, trainer: Trainer) -> tuple[Fit, dict[str, int]]:
    """The fit, and the rounds and bytes that it took, tuning included."""
    ledger = trainer.ledger
    ledger.phase, begin = name, len(ledger)

    def train() -> dict[str, Any]:
        fit = BASELINES[name](trainer)
        return {**vars(fit.models), "labels": fit.labels, "settings": fit.settings}

    saved = ledger.stage(name, train)
    fit = Fit(Models(saved["shared"], saved["private"]), saved["labels"], saved["settings"])
    return fit, {"rounds": len(ledger) - begin, "bytes": ledger.bytes_between(begin, len(ledger))}
