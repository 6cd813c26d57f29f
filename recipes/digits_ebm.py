"""Trains `digits_ebm`, and evaluates its samples with a digit classifier.

Usage: `python recipes/digits_ebm.py [SEED]`. The results are in docs/ebm.md.
"""

import sys
import time

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

import kzoo

seed = int(sys.argv[1]) if sys.argv[1:] else 0
start = time.perf_counter()
run = kzoo.recipes.digits_ebm().override({"train.seed": seed}).fit()
print(f"fit: {time.perf_counter() - start:.0f} s")

digits = load_digits()
real = digits.data / 16
classifier = MLPClassifier((128,), max_iter=300, random_state=0).fit(real, digits.target)
gaussian = np.random.default_rng(0).multivariate_normal(real.mean(0), np.cov(real.T), 1000)
short_chain = run.model.sample(1000, steps=run.recipe.model.langevin_steps)
for name, x in {
    "samples": run.model.sample(1000).reshape(-1, 64) / 255,
    "samples from the training chain": short_chain.reshape(-1, 64) / 255,
    "real digits": real,
    "a Gaussian": gaussian.clip(0, 1),
}.items():
    probabilities = classifier.predict_proba(x)
    nearest = np.sort(cdist(x, real), axis=1)[:, int(x is real)]  # a real digit skips itself
    print(
        f"{name}: {np.mean(probabilities.max(1) >= 0.9):.1%} classified with 90% confidence; "
        f"by digit {np.bincount(probabilities.argmax(1), minlength=10)}; "
        "distance to the nearest real digit: "
        f"median {np.median(nearest):.2f}, min {nearest.min():.2f}"
    )
