"""Image quality metrics. Keras is imported only when features are extracted."""

from kzoo.metrics.comparison import Scores, compare
from kzoo.metrics.fidelity import ms_ssim, psnr, ssim
from kzoo.metrics.frechet import frechet_distance
from kzoo.metrics.networks import FeatureNetwork, KerasFeatures, feature_network
from kzoo.metrics.pairwise import kernel_distance, precision_recall
from kzoo.metrics.statistics import Statistics, inception_score, statistics_of

__all__ = [
    "FeatureNetwork",
    "KerasFeatures",
    "Scores",
    "Statistics",
    "compare",
    "feature_network",
    "frechet_distance",
    "inception_score",
    "kernel_distance",
    "ms_ssim",
    "precision_recall",
    "psnr",
    "ssim",
    "statistics_of",
]
