"""The paper's CIFAR-10 model with 2 blocks a stage, on 8 images."""

import numpy as np

import kzoo
from tests.benchmarks.measure import measure, measure_fit


def build_model(**overrides):
    model = kzoo.recipes.cifar_ebm().override({"model.blocks_per_stage": 2, **overrides}).build()
    rng = np.random.default_rng(0)
    for variable in model.weights:
        if variable.path.endswith("conv2/kernel"):  # initially they are nearly zero
            variable.assign(0.02 * rng.standard_normal(variable.shape, "float32"))
    return model


def time_step():
    model, x = build_model(), np.random.default_rng(0).integers(0, 256, (8, 32, 32, 3), "uint8")
    return measure_fit(model, (x,), repeats=5)


def time_sampling():
    model = build_model(
        **{"optimizer.ema_decay": None}
    )  # like `run.model`, it has one set of weights
    return measure(lambda: model.sample(8, progress=False), repeats=1)


WORKLOADS = {"ebm-step": time_step, "ebm-sample": time_sampling}
