"""The models and representations that a private run refuses."""

from dataclasses import fields

from fedgtv.errors import InputError
from fedgtv.graphs.base import Representation
from fedgtv.graphs.distributions import KernelMean
from fedgtv.graphs.representations import Gradient
from fedgtv.models.base import Model
from fedgtv.models.neural import Neural

# Only these are means of one function of each row.
REPRESENTATIONS = (Gradient, KernelMean)
LOCAL_TRAINING = (
    *("optimizer", "learning_rate", "decay_rounds", "batch_size"),
    *("local_steps", "local_epochs", "personal"),
)


def uncovered(what: str, remedy: str) -> InputError:
    return InputError(f"privacy cannot cover {what}; {remedy}")


def undeclared(name: str, setting: str) -> InputError:
    return InputError(
        f"privacy cannot summarise the column {name!r} from the rows; add it to its `{setting}`"
    )


def check_representation(representation: Representation) -> None:
    if type(representation) not in REPRESENTATIONS:
        raise uncovered(
            f"the representation {type(representation).__name__}", "use 'gradient' or 'kernel_mean'"
        )


def check_model(model: Model) -> None:
    if model.needs_moments:
        raise uncovered("a model that is coupled through predictions", "use one with a gradient")
    if getattr(model, "class_shares", None):
        raise uncovered("the model's class_shares, which count a client's labels", "leave it out")
    for setting in fields(Neural) if isinstance(model, Neural) else ():
        if (
            setting.name in LOCAL_TRAINING
            and (getattr(model, setting.name) or setting.default) != setting.default
        ):
            remedy = "leave it out, since training follows privacy's steps and step_size"
            raise uncovered(f"the model's {setting.name}", remedy)
