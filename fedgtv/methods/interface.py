"""The names from lower layers that a method is written with, so that `fedgtv.methods` can offer them."""

from fedgtv.evaluation.tuning import Candidates
from fedgtv.federation.clients import Clients
from fedgtv.federation.handles import Models
from fedgtv.federation.local import LocalClients, LocalModels
from fedgtv.federation.operation import Lookup, Operation, PerClient
from fedgtv.federation.operations import LocalTraining
from fedgtv.federation.replies import Each, Max, Mean, Reduction, Sum, Total

__all__ = [
    "Candidates",
    "Clients",
    "Each",
    "LocalClients",
    "LocalModels",
    "LocalTraining",
    "Lookup",
    "Max",
    "Mean",
    "Models",
    "Operation",
    "PerClient",
    "Reduction",
    "Sum",
    "Total",
]
