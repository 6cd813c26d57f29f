"""Trains a small inpainter, and compares its results on held-out images with two baselines.

Usage: `python recipes/photos_inpaint.py SOURCE [RECIPE]`, with scikit-image installed. The results
in docs/inpaint.md are for a directory with the `train` and `val` photographs of BSDS500.
"""

import sys

import numpy as np
from skimage.restoration import inpaint_biharmonic

import kzoo
from kzoo.data import sources
from kzoo.models.inpaint.examiner import crop_center

source, name = (*sys.argv[1:], "div2k_inpaint_small")[:2]
run = kzoo.recipes.get(name).override({"data.source": source}).fit()
data = run.recipe.data
held_out = sources.load_dataset(data, None).held_out

biharmonic = []
for index in range(len(held_out)):  # the crops and masks that `evaluate` uses
    image = crop_center(held_out.read_full_image(index), run.recipe.model.evaluation_size)
    mask = run.model.random_mask(image.shape[:2], seed=index)
    inpainted = inpaint_biharmonic(image, mask, channel_axis=-1)
    biharmonic.append(kzoo.metrics.psnr(inpainted[mask], image[mask]))

for metric, value in (run.evaluate() | {"biharmonic_hole_psnr": np.mean(biharmonic)}).items():
    print(f"{metric}: {value:.4g}")
