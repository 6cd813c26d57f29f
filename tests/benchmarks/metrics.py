"""The Fréchet distance at 2048 dimensions, and Inception's features of 32x32 images."""

import numpy as np

from kzoo import metrics
from kzoo.metrics.frechet import Gaussian
from tests.benchmarks.measure import measure


def time_frechet():
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((2048, 2048)) / 45
    features = (np.maximum(rng.standard_normal((5000, 2048)) @ mixing, 0) for _ in range(2))
    real, samples = ((x.mean(0), np.cov(x.T)) for x in features)
    reference = Gaussian(*real)  # the first call factors it
    return measure(lambda: reference.distance(Gaussian(*samples)), repeats=5)


def time_inception():
    """Times the features of 256 images. It downloads the `tv_in1k` weights."""
    network = metrics.feature_network("tv_in1k")
    images = np.random.default_rng(0).integers(0, 256, (256, 32, 32, 3), "uint8")
    return measure(lambda: metrics.statistics_of(images, network), repeats=1)


WORKLOADS = {"frechet": time_frechet, "inception": time_inception}
