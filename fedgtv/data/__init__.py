"""Clients' data: from arrays, tables and files to the stacked rows that models train on."""

from fedgtv.data.encoding import Encoding
from fedgtv.data.federated import FederatedData
from fedgtv.data.leaf import read_leaf
from fedgtv.data.reading import read_table
from fedgtv.data.rows import Rows

__all__ = ["Encoding", "FederatedData", "Rows", "read_leaf", "read_table"]
