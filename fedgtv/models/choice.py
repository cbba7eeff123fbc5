"""From the `model` option to a `Model`."""

from typing import Any

from fedgtv import plugins
from fedgtv.errors import InputError
from fedgtv.models.base import Model, Schema
from fedgtv.models.linear import SVM, Linear, Logistic, Softmax

MODELS: dict[str, Any] = {"linear": Linear, "logistic": Logistic, "softmax": Softmax, "svm": SVM}


def as_model(spec: Any) -> Model:
    model = plugins.resolve("model", spec, MODELS)
    if not isinstance(model, Model):
        raise InputError(f"{type(model).__name__} is not a model")
    return model


def describe_model(model: Model) -> dict[str, Any] | None:
    """The table from which `as_model` rebuilds the model without any code of the user's, if there is one."""
    return plugins.describe(model, MODELS)


def model_for(schema: Schema) -> Model:
    if schema.task == "regression":
        return Linear()
    return Logistic() if schema.n_classes <= 2 else Softmax()
