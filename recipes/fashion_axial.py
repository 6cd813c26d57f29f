"""Trains `fashion_axial`, and compares its code length on the test set with PNG's.

Usage: `python recipes/fashion_axial.py [SOURCE]`. The results are in docs/axial.md.
"""

import io
import sys

import numpy as np
from PIL import Image

import kzoo
from kzoo.data import sources

recipe = kzoo.recipes.fashion_axial()
run = recipe.override({"data.source": sys.argv[1]} if sys.argv[1:] else {}).fit()
print(f"fashion_axial: {run.evaluate()['bits_per_dim']:.3f} bits per dimension")


def compute_png_bits(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG", optimize=True)
    return 8 * file.tell() / image.size


held_out = sources.load_dataset(run.recipe.data, recipe.model.image_shape).held_out
test = held_out.read(slice(None))[..., 0]
print(f"PNG, a file for each image: {np.mean([compute_png_bits(image) for image in test]):.3f}")
print(f"PNG, all in one tall file: {compute_png_bits(np.concatenate(test)):.3f}")
