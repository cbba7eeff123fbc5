"""The built-in convex models. Each local loss is the mean over a client's rows plus `ridge * ||w||^2`."""

import math
from dataclasses import dataclass

from fedgtv.errors import InputError
from fedgtv.models.base import Learner, Model, Schema
from fedgtv.models.linear_losses import LinearLearner
from fedgtv.models.links import CrossEntropy, Link, LogLoss, SquaredError, SquaredHinge
from fedgtv.support import checks


@dataclass(frozen=True)
class LinearModel(Model):
    intercept: bool = True
    ridge: float = 1e-3

    def __post_init__(self) -> None:
        checks.flag("intercept", self.intercept)
        checks.number("ridge", self.ridge)

    @property
    def task(self) -> str:
        return "classification"

    def _learner(self, schema: Schema, link: Link, n_outputs: int) -> Learner:
        n_features = math.prod(schema.feature_shape)
        if n_features + self.intercept == 0:
            raise InputError("the data have no features and the model has no intercept")
        return LinearLearner(link, n_features, n_outputs, bool(self.intercept), float(self.ridge))


@dataclass(frozen=True)
class Linear(LinearModel):
    """Least squares: mean (x'w - y)^2. The ridge leaves the intercept alone."""

    ridge: float = 0.0

    @property
    def task(self) -> str:
        return "regression"

    def prepare(self, schema: Schema) -> Learner:
        return self._learner(schema, SquaredError(), 1)


@dataclass(frozen=True)
class Logistic(LinearModel):
    """Two classes: mean log(1 + exp(-s x'w)), where s is +1 for the class that sorts last."""

    def prepare(self, schema: Schema) -> Learner:
        if schema.n_classes > 2:
            raise InputError(
                f"the logistic model takes 2 classes, not {schema.n_classes}; use model='softmax'"
            )
        return self._learner(schema, LogLoss(), 1)


@dataclass(frozen=True)
class Softmax(LinearModel):
    """Multinomial logistic regression: mean cross-entropy, with one score a class."""

    def prepare(self, schema: Schema) -> Learner:
        return self._learner(schema, CrossEntropy(), max(schema.n_classes, 2))


@dataclass(frozen=True)
class SVM(LinearModel):
    """A linear support vector machine: mean max(0, 1 - s x'w)^2, one against the rest past two classes."""

    def prepare(self, schema: Schema) -> Learner:
        return self._learner(schema, SquaredHinge(), schema.n_classes if schema.n_classes > 2 else 1)
