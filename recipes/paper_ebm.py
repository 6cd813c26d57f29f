"""The energy model's experiments (Gao et al., 2021): FID and Inception Score of 50,000 samples.

Usage: `python recipes/paper_ebm.py`. It resumes. It takes weeks of GPU time, and has not been run.
"""

import kzoo

LSUN = [f"lsun_{scene}{size}_ebm" for scene in ("church", "bedroom") for size in (64, 128)]
EVALUATION_OVERRIDES = {"monitor.fid_samples": 50_000, "model.langevin_noise_scale": 0.99}

for name in ["cifar_ebm", "celeba_ebm", *LSUN]:
    print(name, kzoo.recipes.get(name).fit().evaluate(EVALUATION_OVERRIDES))
