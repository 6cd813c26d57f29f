"""Zoom-to-Inpaint's experiments (Kim et al., 2022): small and large masks, on two data sets.

Usage: `python recipes/paper_inpaint.py`. It resumes. It takes weeks of GPU time, and has not been
run. The masks are sampled as the paper's are, but are not its test files.
"""

import kzoo

for stage in ("places_inpaint_coarse", "places_inpaint_refine", "div2k_inpaint_sr"):
    kzoo.recipes.get(stage).fit()
for stage, masks in (("div2k_inpaint_joint", "small"), ("div2k_inpaint_large", "large")):
    run = kzoo.recipes.get(stage).fit()
    for source in ("tfds:div2k", "tfds:places365_small"):
        print(masks, source, run.evaluate({"data.source": source, "model.evaluation_masks": masks}))
