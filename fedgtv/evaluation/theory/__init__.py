"""The cluster bound of GTVMin, as mathematics on a graph, parameters and loss values."""

from fedgtv.evaluation.theory.cluster_bound import Certificate, certificate

__all__ = ["Certificate", "certificate"]
