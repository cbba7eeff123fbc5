import pytest

from fedgtv.api.simulation import in_process
from fedgtv.config.options import Options, Plan
from fedgtv.federation.clients import Trainer
from fedgtv.methods import choose_baselines, train_baseline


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
