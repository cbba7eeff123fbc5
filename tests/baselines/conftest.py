import pytest

from fedgtv.baselines import choose_baselines, train_baseline
from fedgtv.federation.trainer import Trainer
from fedgtv.options import Options, Plan
from fedgtv.simulation import in_process


@pytest.fixture(scope="session")
def train():
    """One baseline's fit, without the GTVMin run around it."""

    def train(data, name, **options):
        def job(federation):
            trainer = Trainer.set_up(federation, plan)
            return train_baseline(*choose_baselines(name, trainer), trainer)[0]

        plan = Plan(Options(**options))
        return in_process(data, plan, job)

    return train
