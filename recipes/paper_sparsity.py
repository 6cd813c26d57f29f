"""SAFE's experiments on images (Lee et al., 2025): sparsity, wrong labels and robustness.

Usage: `python recipes/paper_sparsity.py [CIFAR-10-C]`. It resumes. It takes days of GPU time, and
has not been run. λ and ρ stay at each recipe's values, where the paper tunes them for each cell.
"""

import itertools
import sys

import kzoo

NETWORKS = "cifar_safe", "cifar_vgg_safe", "cifar100_safe", "cifar100_vgg_safe"
SPARSITIES = 0.9, 0.95, 0.98, 0.99, 0.995
ROBUSTNESS_OVERRIDES = {
    "model.attacks": ["linf", "l2"],
    "model.corruptions": (*sys.argv[1:], None)[0],
}

for name, sparsifier, sparsity in itertools.product(NETWORKS, ("safe", "admm", "gmp"), SPARSITIES):
    overrides = {"model.sparsifier": sparsifier, "model.sparsity": sparsity}
    run = kzoo.recipes.get(name).override(overrides).fit()
    print(name, overrides, run.evaluate(ROBUSTNESS_OVERRIDES if name == "cifar_safe" else {}))

for sparsifier, noise in itertools.product(("safe", "admm"), (0.25, 0.5, 0.75)):
    overrides = {"model.sparsifier": sparsifier, "model.label_noise": noise}
    print(overrides, kzoo.recipes.cifar_noisy_safe().override(overrides).fit().evaluate())
