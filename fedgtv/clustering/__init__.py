"""Fair spectral clustering: an embedding that is fair by constraint, rounded to balanced clusters."""

from fedgtv.clustering.embedding import fair_embedding
from fedgtv.clustering.estimator import FairSpectralClustering

__all__ = ["FairSpectralClustering", "fair_embedding"]
