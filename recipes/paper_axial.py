"""The Axial Transformer's experiments (Ho et al., 2019): bits per dimension on ImageNet.

Usage: `python recipes/paper_axial.py DIRECTORY_32 DIRECTORY_64`, with the images of van den Oord
et al. (2016). It resumes. It takes weeks of GPU time, and has not been run.
"""

import sys

import kzoo

for name, source in zip(("imagenet32_axial", "imagenet64_axial"), sys.argv[1:], strict=False):
    print(name, kzoo.recipes.get(name).override({"data.source": source}).fit().evaluate())
