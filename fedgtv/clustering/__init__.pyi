from .embedding import fair_embedding as fair_embedding
from .estimator import FairSpectralClustering as FairSpectralClustering
