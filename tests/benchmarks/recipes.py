"""Each recipe's step at its own size and batch, in a plain `fit`. The papers' need a GPU."""

import functools
import itertools

import kzoo
from tests.benchmarks.inpaint import random_vgg
from tests.benchmarks.measure import measure_seconds, summarize_timings

MAX_WARMUP_STEPS = 100  # enough for torch to record each branch of SAFE and of the GQN twice
WARMUP_SECONDS, TIMED_SECONDS = 10, 2


def time_fit(name, precision):
    """Times the first step, and then the mean step of three fits, which fetch logs in bulk."""
    recipe = kzoo.recipes.get(name).override({"train.precision": precision})
    if isinstance(recipe.model, kzoo.models.SparseClassifierConfig):
        recipe = recipe.override({"model.steps": recipe.train.steps})
    model, batch = recipe.build(), recipe.model.random_batch(recipe.train.batch_size)
    model.finishes_fit = False
    if getattr(recipe.model, "vgg", None) == "vgg19":
        model.perceptual = kzoo.losses.Perceptual(weights=random_vgg())

    def time_step(count):
        options = {"steps_per_epoch": count, "shuffle": False, "verbose": 0}
        return measure_seconds(lambda: model.fit(itertools.repeat(batch), **options)) / count

    first_seconds = time_step(1)
    time_step(min(int(WARMUP_SECONDS / time_step(2)) + 1, MAX_WARMUP_STEPS))
    count = int(TIMED_SECONDS / time_step(2)) + 1
    return summarize_timings(first_seconds, *(time_step(count) for _ in range(3)))


WORKLOADS = {
    f"fit-{name}{suffix}": functools.partial(time_fit, name, precision)
    for name in kzoo.recipes.names()
    for suffix, precision in (("", "float32"), ("-bfloat16", "bfloat16"))
}
