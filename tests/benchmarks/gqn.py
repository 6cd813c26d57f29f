"""The paper's GQN, on 8 scenes of 3 context views."""

import kzoo
from tests.benchmarks.measure import measure, measure_fit

THREE_VIEWS = {"model.min_views": 3, "model.max_views": 3}


def time_step(shared=False, scenes=8, overrides=THREE_VIEWS, repeats=3):
    sharing = {"model.share_generator": shared, "model.share_inference": shared}
    recipe = kzoo.recipes.shepard_metzler5_gqn().override(overrides | sharing)
    return measure_fit(recipe.build(), recipe.model.random_batch(scenes), repeats)


def time_sampling():
    recipe = kzoo.recipes.shepard_metzler5_gqn().override(THREE_VIEWS)
    model, (images, viewpoints) = recipe.build(compile=False), recipe.model.random_batch(8)
    return measure(lambda: model.render(model.encode(images, viewpoints), viewpoints[:, 0]), 7)


WORKLOADS = {
    "gqn-step": time_step,
    "gqn-shared-step": lambda: time_step(shared=True),
    "gqn-step-paper": lambda: time_step(scenes=36, overrides={}, repeats=1),
    "gqn-sample": time_sampling,
}
