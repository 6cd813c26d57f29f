"""What every family must do, checked on a reduced version of its offline recipe."""

import functools
from pathlib import Path

import keras
import numpy as np
import pytest

import kzoo
from kzoo.core.state import assign_values, snapshot_values
from tests.toys import (
    SLOW_IF_COMPILED,
    InjectedError,
    RunAtStep,
    load_final_state,
    raise_injected_error,
)

pytestmark = [pytest.mark.contract, pytest.mark.usefixtures("no_curves")]

REDUCED_MODELS = {
    "digits_ebm": {
        "model.width": 4,
        "model.width_multipliers": [1],
        "model.num_noise_levels": 3,
        "model.langevin_steps": 2,
        "model.sampling_steps": 3,
        "model.dropout": 0.1,
        "model.random_flip": True,
        "data.held_out_share": 0.002,
    },
    "digits_axial": {
        "model.image_size": [2, 3],
        "model.image_channels": 3,
        "model.channel_mode": "encoder",
        "model.width": 8,
        "model.inner_blocks": 1,
        "model.outer_blocks": 0,
        "model.logits_init_scale": 1,
        "data.held_out_share": 0.002,
    },
    "cubes_gqn": {
        "data.source": "cubes:scenes=20,held_out=2,views=3",
        "model.image_size": 4,
        "model.decoder_steps": 2,
        "model.state_width": 4,
        "model.scene_width": 4,
        "model.max_views": 2,
    },
    "photo_inpaint": {
        "model.width": 4,
        "model.depth": 1,
        "model.patch_size": 8,
        "model.sr_patch_size": 4,
        "model.output_init_scale": 1,
        "model.gan_weight": 0.5,
        "model.stages": ["joint"],
        "model.stroke_scale": 0.1,
    },
    "digits_safe": {
        "model.network": "resnet8",
        "model.image_size": 4,
        "model.width": 8,
        "model.exclude": ["stage[01]*"],
        "model.crop_padding": 1,
        "model.dual_update_steps": 3,
        "model.tuning_examples": 8,
        "data.held_out_share": 0.002,
    },
}
SHORT_RUN = {
    "train.steps": 6,
    "train.batch_size": 4,
    "train.checkpoint_every_steps": 2,
    "optimizer.warmup_steps": 1,
    "monitor.samples": 0,
}


parametrize_families = pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=SLOW_IF_COMPILED if x == "photo_inpaint" else ())
        for x in REDUCED_MODELS
    ],
)


def make_recipe(name):
    return kzoo.recipes.get(name).override(SHORT_RUN | REDUCED_MODELS[name])


@functools.cache
def build_shared_model(name):
    """Returns a float32 model whose step compiles once for all tests, and its initial state."""
    model = make_recipe(name).build()
    return model, snapshot_values(model.variables + model.optimizer.variables)


def reset_shared_model(name):
    model, initial_values = build_shared_model(name)
    assign_values(model.variables + model.optimizer.variables, initial_values)
    return model


def test_every_family_is_covered():
    def get_config_classes(names):
        return {type(kzoo.recipes.get(name).model) for name in names}

    assert get_config_classes(REDUCED_MODELS) == get_config_classes(kzoo.recipes.names())


@parametrize_families
def test_monitored_and_resumed_run_matches_uninterrupted_run(name):
    recipe = make_recipe(name)
    recipe.fit("uninterrupted")
    monitored = recipe.override({"monitor.every_steps": 3, "monitor.samples": 2})
    with pytest.raises(InjectedError):
        monitored.fit("resumed", [RunAtStep(4, raise_injected_error)])
    assert recipe.fit("resumed").step == 6
    np.testing.assert_equal(load_final_state("resumed"), load_final_state("uninterrupted"))
    assert list(Path("resumed/pictures").glob("*-0000003.png"))


@parametrize_families
def test_fit_accepts_any_loader_and_saving_preserves_all_state(name):
    import tensorflow as tf
    import torch

    model = reset_shared_model(name)
    batch = model.config.random_batch(4)

    def train_from_start(*data):
        reset_shared_model(name)
        assert np.isfinite(
            model.fit(*data, epochs=2, shuffle=False, verbose=0).history["loss"]
        ).all()
        return snapshot_values(model.weights + model.optimizer.variables)

    expected = train_from_start(*batch)
    examples = [keras.tree.map_structure(lambda x, i=i: x[i], batch) for i in range(4)]
    np.testing.assert_equal(
        train_from_start(tf.data.Dataset.from_tensor_slices(batch).batch(4)), expected
    )
    np.testing.assert_equal(train_from_start(torch.utils.data.DataLoader(examples, 4)), expected)

    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    assert loaded.config == model.config
    np.testing.assert_equal(snapshot_values(loaded.weights + loaded.optimizer.variables), expected)


@parametrize_families
@pytest.mark.parametrize(
    "half_dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.once)]
)
def test_half_precision_stays_near_float32(name, half_dtype, monkeypatch):
    def train_one_step(model):
        monkeypatch.setattr(type(model), "finishes_fit", False)
        logs = model.fit(*model.config.random_batch(4), verbose=0).history
        return {log: values[0] for log, values in logs.items()}

    model = make_recipe(name).override({"train.precision": half_dtype}).build()
    if half_dtype == "float16":
        for variable in model.optimizer.variables:  # the initial scale overflows
            variable.assign(4.0 if variable.name == "dynamic_scale" else variable.value)
    actual, expected = train_one_step(model), train_one_step(reset_shared_model(name))
    assert actual["gradient_norm"] != expected["gradient_norm"]
    assert actual["gradient_norm"] == pytest.approx(expected["gradient_norm"], rel=0.1)


def measure_saved_bytes(model, batch_size):
    """Returns the size of the tensors that torch stores for the backward pass of one step."""
    import torch

    storages = {}

    def record_storage(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda x: x):
        model.train_step(tuple(map(torch.tensor, model.config.random_batch(batch_size))))
    return sum(storage.nbytes() for storage in storages.values())


def measure_bytes_per_example(name, overrides):
    """Returns the measured and the estimated activation memory of one example."""
    model = kzoo.recipes.get(name).override(overrides).build()
    return measure_saved_bytes(model, 2) - measure_saved_bytes(model, 1), model.bytes_per_example()


@pytest.mark.skipif(keras.config.backend() != "torch", reason="uses the hooks of torch's autograd")
class TestActivationMemory:
    @pytest.mark.parametrize(
        "options",
        [{}, {"model.normalization": "instance", "model.dropout": 0.1}, {"model.attention": True}],
    )
    def test_energy_model_estimate_is_an_upper_bound(self, options):
        overrides = {"model.image_size": 16, "model.langevin_steps": 0, **options}
        measured, estimate = measure_bytes_per_example("digits_ebm", overrides)
        assert estimate / 3 < measured < estimate

    def test_axial_estimate_is_an_upper_bound_and_bfloat16_stores_less(self):
        measured, estimate = measure_bytes_per_example("digits_axial", {})
        measured_half, _ = measure_bytes_per_example(
            "digits_axial", {"train.precision": "bfloat16"}
        )
        assert estimate / 2 < measured < estimate
        assert measured_half < 0.75 * measured
