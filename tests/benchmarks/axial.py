"""The paper's ImageNet-32 model, narrowed to 256 features, on 16 images of 16x16."""

import numpy as np

import kzoo
from tests.benchmarks.measure import measure, measure_fit

SMALL = {"model.image_size": 16, "model.width": 256}
WITHOUT_EMA = {"optimizer.ema_decay": None}  # as `run.model` has
IMAGES = np.random.default_rng(0).integers(0, 256, (16, 16, 16, 3), "uint8")


def build_model(overrides, compile=False):
    nonzero_init = {"model.residual_init_scale": 1, "model.logits_init_scale": 1}
    return kzoo.recipes.imagenet32_axial().override(nonzero_init | overrides).build(compile)


def time_step():
    model = build_model(SMALL, compile=True)
    return measure_fit(model, (IMAGES,), repeats=5)


def time_likelihood():
    model = build_model(SMALL | WITHOUT_EMA)
    return measure(lambda: model.bits_per_dim(IMAGES), repeats=5)


def time_sampling():
    model = build_model(SMALL | WITHOUT_EMA)
    return measure(lambda: model.sample(16, progress=False), repeats=3)


def time_paper_sampling():
    """One image at the paper's size. It takes minutes, so the first call is the only one."""
    model = build_model(WITHOUT_EMA)
    return measure(lambda: model.sample(1, progress=False), repeats=0)


WORKLOADS = {
    "axial-step": time_step,
    "axial-score": time_likelihood,
    "axial-sample": time_sampling,
    "axial-sample-paper": time_paper_sampling,
}
