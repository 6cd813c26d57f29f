"""Trains LeNet-300-100 on Fashion-MNIST with each sparsifier, and prints the test accuracies.

Usage: `python recipes/fashion_sparsity.py [SOURCE]`. It resumes. The results are in docs/sparse.md.
"""

import sys

import numpy as np

import kzoo

SPARSITIES = 0.9, 0.95, 0.98, 0.99
SEEDS = 0, 1, 2

recipe = kzoo.recipes.fashion_safe()
quiet = {"monitor.samples": 0, "monitor.every_steps": recipe.train.steps}
recipe = recipe.override(quiet | ({"data.source": sys.argv[1]} if sys.argv[1:] else {}))


def train(sparsifier, sparsity, seed):
    overrides = {"model.sparsifier": sparsifier, "model.sparsity": sparsity, "train.seed": seed}
    return recipe.override(overrides).fit()


def format_cell(accuracies):
    return f"{100 * np.mean(accuracies):.1f} ± {100 * np.std(accuracies, ddof=1):.1f}"


dense = [train("none", 0.9, seed).evaluate() for seed in SEEDS]
rows = {
    "one-shot magnitude": [format_cell([x[f"accuracy@{s}"] for x in dense]) for s in SPARSITIES]
}
for sparsifier in ("safe", "safe+", "admm", "gmp", "iht"):
    runs = ([train(sparsifier, sparsity, seed) for seed in SEEDS] for sparsity in SPARSITIES)
    rows[sparsifier] = [
        format_cell([run.history["val_accuracy"][-1] for run in seed_runs]) for seed_runs in runs
    ]

print(f"dense: {format_cell([metrics['accuracy'] for metrics in dense])}")
print("| method |", " | ".join(f"{sparsity:.0%}" for sparsity in SPARSITIES), "|")
for name, cells in rows.items():
    print(f"| {name} |", " | ".join(cells), "|")
