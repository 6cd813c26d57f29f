"""Trains a GQN of cubes, and compares its views of unseen scenes with two baselines.

Usage: `python recipes/cubes_gqn.py [RECIPE]`. The results are in docs/gqn.md.
"""

import sys

import numpy as np

import kzoo
from kzoo.data import sources

run = kzoo.recipes.get(sys.argv[1] if sys.argv[1:] else "cubes_gqn_small").fit()
model, dataset = run.model, sources.read_model_source(run.recipe.model, run.recipe.data)
images, viewpoints = dataset.held_out.read(slice(None))
target, pose = images[:, -1], viewpoints[:, -1]
mean_image = dataset.train.read_evenly_spaced(1000)[0].mean(axis=(0, 1))


def compute_mse(prediction):
    return np.mean(np.square((prediction - target.astype(float)) / 256))


print("| views | prior sample | mean image | nearest view | uncertainty | surprise |")
for views in (1, 3, 5):
    representation = model.encode(images[:, :views], viewpoints[:, :views])
    nearest = np.linalg.norm(viewpoints[:, :views, :3] - pose[:, None, :3], axis=2).argmin(1)
    predictions = (
        model.render(representation, pose),
        mean_image,
        images[np.arange(len(images)), nearest],
    )
    print(
        f"| {views} |",
        *(f"{compute_mse(prediction):.4f} |" for prediction in predictions),
        f"{model.uncertainty(representation, pose, samples=8).mean():.2f} |",
        f"{model.surprise(representation, target, pose).mean():.2f} |",
    )
