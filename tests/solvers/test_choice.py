"""A solver that does not suit the model is refused before the first round."""

import pytest
from torch import nn

import fedgtv
from tests.reference import LeastSquares, ragged_problem


def test_the_missing_method_is_named():
    with pytest.raises(fedgtv.InputError, match="'fedgd' needs the model's `smoothness`"):
        ragged_problem().run(model=LeastSquares(), alpha=1, solver="fedgd")


def test_plain_gradient_steps_are_refused_for_personal_layers():
    model = fedgtv.models.Torch(
        lambda: nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1)), "mse", personal=["1"]
    )
    with pytest.raises(fedgtv.InputError, match="cannot train personal layers"):
        ragged_problem().run(model=model, alpha=1, solver={"name": "fedgd", "step_size": 0.1})
