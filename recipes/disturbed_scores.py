"""Computes FID and its relatives between real images under increasing blur and noise.

Usage: `python recipes/disturbed_scores.py SOURCE [NETWORK]`. The results are in docs/scores.md.
"""

import sys

import numpy as np
from scipy import ndimage

import kzoo
from kzoo.data import Data, sources

COUNT = 200

network = kzoo.metrics.feature_network(*sys.argv[2:])
held_out = sources.load_dataset(Data(source=sys.argv[1]), (32, 32, 3)).held_out
images = held_out.read_evenly_spaced(2 * COUNT)
reference, real = kzoo.metrics.statistics_of(images[::2], network), images[1::2].astype(float)
noise = np.random.default_rng(0).standard_normal(real.shape)
corrupted = {"none": real}
corrupted |= {f"blur {s}": ndimage.gaussian_filter(real, (0, s, s, 0)) for s in (0.5, 1, 2)}
corrupted |= {f"noise {s}": (real + s * noise).clip(0, 255) for s in (5, 15, 45)}
for name, x in corrupted.items():
    metrics = kzoo.metrics.compare(x, reference, network, value_range=(0, 255))
    print(name, *(f"{key}={value:.4g}" for key, value in metrics.get_means().items()))
