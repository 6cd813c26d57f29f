"""Properties of the energy model that are independent of its weights."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from scipy import linalg

import kzoo
from kzoo.core import backend
from kzoo.core.compilation import compile_function
from kzoo.core.errors import ConfigError, DataError, DivergedError
from kzoo.core.noise import Noise, make_seed_key
from kzoo.core.state import snapshot_values
from kzoo.models import RecoveryEBM, RecoveryEBMConfig
from kzoo.models.ebm.diffusion import Diffusion
from kzoo.models.ebm.layers import LayerContext
from kzoo.models.ebm.spectral import Linear, run_power_iteration
from kzoo.training.config import Optimizer
from tests.parity import relative_error

SMALL_CONFIG = RecoveryEBMConfig(
    image_size=4,
    width=8,
    width_multipliers=(1,),
    blocks_per_stage=1,
    num_noise_levels=3,
    langevin_steps=2,
    langevin_step_scale=2e-4,
    power_iterations=1,
)
to_numpy = ops.convert_to_numpy


class InstrumentedEBM(RecoveryEBM):
    def compute_energy_and_gradient(self, y, t):
        f = self.log_density(y, t)
        return f, backend.input_grad(lambda y: self.log_density(y, t), y)

    def compute_step_gradients(self, x):
        vectors = self.network.compute_singular_vectors()
        frozen = self.network.prepare_energy(vectors, x.shape[0], constant_weights=True)
        return self.gradients(self.make_loss(x, self.noise(x.shape[0]), vectors, frozen, True))


def build_model(perturb=True, ema_decay=None, **overrides):
    """Builds a small model. `perturb` adds noise, so that no residual branch is near zero."""
    model = InstrumentedEBM(SMALL_CONFIG.override(overrides), seed=0, ema_decay=ema_decay)
    rng = np.random.default_rng(0)
    if perturb:
        for variable in model.trainable_variables:
            variable.assign(variable.numpy() + 0.1 * rng.standard_normal(variable.shape, "float32"))
    return model


def make_images(model, count=4):
    return np.random.default_rng(1).integers(0, 256, (count, *model.config.image_shape), "uint8")


def make_float_images(model, count=4):
    return ops.array(make_images(model, count) / 127.5 - 1, "float32")


def make_noise(count):
    return Noise.of(ops.array(make_seed_key(0)), ops.arange(count, dtype="int32"))


def run_chain(energy, x_next, level, noise_scale, **overrides):
    config = SMALL_CONFIG.override(overrides)
    diffusion = Diffusion(config)
    t = ops.array([level] * len(x_next), "int32")
    compiled = compile_function(
        lambda x: diffusion.run_chain(
            energy, x, t, make_noise(len(x_next)), noise_scale, config.langevin_steps
        )
    )
    return to_numpy(compiled(ops.array(x_next, "float32"))), diffusion


@pytest.mark.once
@given(st.integers(2, 501))
def test_levels_preserve_variance_and_compose(levels):
    diffusion = Diffusion(SMALL_CONFIG.override({"num_noise_levels": levels}))
    np.testing.assert_allclose(diffusion.alpha_total**2 + diffusion.sigma_total**2, 1)
    np.testing.assert_allclose(np.cumprod(diffusion.alpha), diffusion.alpha_total)
    assert (diffusion.sigma > 0).all()


@pytest.mark.once
@pytest.mark.parametrize("levels", [1, 502])
def test_rejects_out_of_range_level_counts(levels):
    with pytest.raises(ConfigError, match=f"num_noise_levels={levels}"):
        SMALL_CONFIG.override({"num_noise_levels": levels})


def test_constant_energy_without_noise_only_rescales():
    x = np.random.default_rng(0).standard_normal((2, 3, 3, 1))
    actual, diffusion = run_chain(lambda y, _: 0 * ops.sum(y), x, 1, 0.0)
    np.testing.assert_allclose(actual, x / diffusion.alpha[2], rtol=1e-6)


def test_last_level_is_random_walk():
    actual, diffusion = run_chain(
        lambda y, _: 0 * ops.sum(y), np.ones((50, 20, 20, 1)), 2, 1.0, langevin_steps=9
    )
    assert actual.mean() == pytest.approx(1, abs=0.01)
    assert actual.var() == pytest.approx(9 * diffusion.step_size[2] ** 2, rel=0.04)


def test_chain_converges_to_gaussian_posterior_mean():
    overrides = {"langevin_steps": 150, "langevin_step_scale": 2e-3}
    step = float(Diffusion(SMALL_CONFIG.override(overrides)).step_size[1])
    actual, diffusion = run_chain(
        lambda y, _: -(step**2) * y * y / 2, np.full((50, 20, 20, 1), 3.0), 1, 1.0, **overrides
    )
    mean = actual.mean() * diffusion.input_scale[1]
    assert mean == pytest.approx(3 / (1 + diffusion.sigma[2] ** 2), abs=0.02)


def test_energy_and_gradient_are_independent_across_batch():
    model = build_model(
        image_size=(5, 7),
        image_channels=2,
        width=5,
        width_multipliers=(1, 2),
        normalization="instance",
    )
    compute = model.compiled_method("compute_energy_and_gradient")
    y, t = make_float_images(model), ops.array([0, 1, 2, 1], "int32")
    modified = ops.concatenate([y[:1], -y[1:]]), ops.array([0, 2, 0, 0], "int32")
    for expected, actual in zip(compute(y, t), compute(*modified), strict=True):
        assert relative_error(actual[0], expected[0]) < 1e-5
        assert relative_error(actual[1], expected[1]) > 1e-2


@pytest.mark.once
def test_batch_norm_with_mixed_levels_does_not_diverge():
    model = build_model(perturb=False, normalization="batch", num_noise_levels=6, langevin_steps=10)
    logs = model.compiled_method("compute_step_gradients")(make_float_images(model, 24))[1]
    assert to_numpy(logs["by_level"])[3].all()
    assert float(logs["recovery_error"]) < 3


@pytest.mark.once
def test_initial_block_equals_shortcut():
    model = build_model(perturb=False)
    context = LayerContext(model.network.compute_singular_vectors(), 2, True, "float32")
    block = model.network.stages[0].blocks[0]
    apply_block = block.prepare_forward(context, (4, 4), ops.ones((3, 32)), pool=False)
    x = ops.array(np.random.default_rng(0).standard_normal((2, 4, 4, 8), "float32"))
    assert 0 < relative_error(apply_block(x, ops.eye(3)[:2], None), x) < 1e-4


@pytest.mark.once
def test_final_leaky_relu_is_applied():
    def compute_energy(activation):
        model = build_model(final_activation=activation)
        model.network.head.kernel.assign(np.zeros((32, 8)))
        model.network.head.bias.assign(np.ones(8))
        model.network.conv_in.bias.assign(np.full(8, -100.0))
        model.network.stages[0].blocks[0].conv2.scale.assign(np.zeros(8))
        return to_numpy(model(np.zeros((1, 4, 4, 3), "float32")))[0]

    assert (compute_energy("leaky_relu"), compute_energy("relu")) == pytest.approx(
        (-20 * 8 * 16, 0)
    )


@pytest.mark.once
def test_loss_is_invariant_to_normalized_kernel_scale():
    model = build_model()
    kernel, x = model.network.conv_in.kernel, make_float_images(model)
    gradients, before = model.compiled_method("compute_step_gradients")(x)
    gradient = to_numpy(gradients[[v is kernel for v in model.trainable_variables].index(True)])
    cosine = (
        np.vdot(gradient, kernel.numpy())
        / np.linalg.norm(gradient)
        / np.linalg.norm(kernel.numpy())
    )
    assert abs(cosine) < 1e-5
    kernel.assign(7 * kernel.numpy())
    after = model.compiled_method("compute_step_gradients")(x)[1]
    assert float(after["loss"]) == pytest.approx(float(before["loss"]), rel=1e-4)


@pytest.mark.once
@pytest.mark.parametrize(
    ("capped", "variance", "expected_norm"), [(False, 1e-10, 1), (True, 9, 1), (True, 1e-4, None)]
)
def test_initial_kernel_is_normalized(capped, variance, expected_norm):
    layer = Linear(
        "a", (3, 3, 16, 24), np.random.default_rng(0), True, capped=capped, variance=variance
    )
    u, v = run_power_iteration(layer.kernel.value[None], layer.u.value[None], 1)
    kernel = to_numpy(layer.compute_weights({id(layer): (u[0], v[0])})[0])
    if expected_norm:
        assert linalg.svdvals(kernel.reshape(-1, 24))[0] == pytest.approx(expected_norm, abs=2e-3)
    else:
        np.testing.assert_array_equal(kernel, layer.kernel.numpy())


@pytest.mark.once
@given(st.integers(1, 40))
def test_repeated_squaring_matches_power_iteration(count):
    rng = np.random.default_rng(count)
    w, u = rng.standard_normal((20, 6)), rng.standard_normal(6)
    actual = run_power_iteration(w[None], u[None], count, np)
    for _ in range(count):
        v = w @ u / linalg.norm(w @ u)
        u = v @ w / linalg.norm(v @ w)
    np.testing.assert_allclose(np.hstack(actual)[0], np.hstack([u, v]), atol=1e-9)


@pytest.mark.once
def test_loss_and_gradients_are_zero_when_chain_returns_data(monkeypatch):
    monkeypatch.setattr(Diffusion, "sample_pair", lambda self, x, t, noise: (x, x))
    monkeypatch.setattr(Diffusion, "run_chain", lambda self, energy, x, *args: x)
    model = build_model()
    gradients, logs = model.compiled_method("compute_step_gradients")(make_float_images(model))
    assert abs(float(logs["loss"])) < 1e-6
    assert max(np.abs(to_numpy(g)).max() for g in gradients) < 1e-5


def test_winograd_gradients_match_builtin_convolution(monkeypatch):
    def compute_gradients():
        model = build_model(
            image_size=(6, 8),
            width_multipliers=(1, 2),
            activation="swish",
            final_activation="swish",
        )
        return model.compiled_method("compute_step_gradients")(make_float_images(model))[0]

    def prepare_builtin(kernel, pixels, stride, pool, constant):
        def convolve(x):
            y = ops.conv(x, kernel, stride, "same")
            return ops.average_pool(y, 2, 2) if pool else y

        return convolve

    monkeypatch.setattr("kzoo.ops.cpu.convolution.select_winograd_tile", lambda *args: 4)
    actual = compute_gradients()
    monkeypatch.setattr("kzoo.models.ebm.layers.prepare_convolution", prepare_builtin)
    expected = compute_gradients()
    assert max(relative_error(*pair) for pair in zip(actual, expected, strict=True)) < 1e-3


def test_micro_batches_match_full_batch_with_dropout_and_flips():
    def train_model(micro_batch_size):
        model = build_model(dropout=0.3)
        model.compile(keras.optimizers.SGD(0.1), micro_batch_size=micro_batch_size)
        logs = model.fit(make_images(model, 6), batch_size=6, verbose=0).history
        return np.concatenate([w.ravel() for w in snapshot_values(model.trainable_variables)]), logs

    (expected, expected_logs), (actual, actual_logs) = train_model(None), train_model(2)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_allclose(
        list(actual_logs.values()), list(expected_logs.values()), rtol=1e-4, atol=1e-6
    )


@pytest.mark.once
def test_dropout_requires_noise_and_resamples_masks():
    model = build_model(dropout=0.5)
    vectors = model.network.compute_singular_vectors()
    energy = model.network.prepare_energy(vectors, 4, True)(ops.zeros(4, "int32"))
    y = make_float_images(model)
    values = [
        to_numpy(energy(y, noise)) for noise in (None, make_noise(4).fold(0), make_noise(4).fold(1))
    ]
    assert len({x.tobytes() for x in values}) == 3
    np.testing.assert_allclose(
        values[0], to_numpy(build_model().log_density(y, ops.zeros(4, "int32"))), rtol=1e-5
    )


def test_inference_changes_no_variable_and_first_step_changes_only_u():
    model = build_model(ema_decay=0.5)
    model.compile(Optimizer(learning_rate=0.1, warmup_steps=5).build(10))
    before, x = snapshot_values(model.variables), make_images(model)
    model.sample(2)
    model.evaluate(x, verbose=0)
    assert model.predict(x, batch_size=3, verbose=0).shape == (4,)
    np.testing.assert_equal(snapshot_values(model.variables), before)

    weights = snapshot_values(model.trainable_variables)
    u = snapshot_values([model.network.conv_in.u])
    model.fit(x, verbose=0)
    np.testing.assert_equal(snapshot_values(model.trainable_variables), weights)
    assert not np.allclose(snapshot_values([model.network.conv_in.u]), u)


def test_sampling_uses_current_ema_and_depends_only_on_seed():
    model = build_model(ema_decay=0.5, image_channels=5)  # the EMA has the unperturbed weights
    levels = model.sample_levels(3, seed=4)
    assert (levels.shape, levels.dtype) == ((4, 3, 4, 4, 5), np.uint8)
    unperturbed = build_model(perturb=False, image_channels=5)
    np.testing.assert_allclose(levels[0], unperturbed.sample(3, seed=4), atol=1)
    np.testing.assert_allclose(levels[0, :1], unperturbed.sample(1, seed=4), atol=1)
    no_steps = model.sample_levels(3, seed=4, steps=0)  # the last level's input scale is 1
    np.testing.assert_array_equal(no_steps[-2], levels[-1])
    assert np.abs(levels[0] - model.sample(3, seed=5).astype(int)).mean() > 20


@pytest.mark.once
@pytest.mark.parametrize(
    ("losses", "message"),
    [
        ([1, -2e6], "diverged to -2e\\+06"),
        ([1e9], "diverged to"),
        ([-1, -1, 1, -1, -1, -1], "negative for 3 steps"),
    ],
)
def test_divergence_stops_training(losses, message):
    model = build_model(negative_loss_patience=2)
    stop = model.divergence_stop()
    stop.set_model(model)
    for loss in losses[:-1]:
        stop.on_train_batch_end(0, {"loss": loss})
    with pytest.raises(DivergedError, match=message):
        stop.on_train_batch_end(0, {"loss": losses[-1]})


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.full((2, 4, 4, 3), 0.5), r"2 \* x - 1"),
        (np.full((2, 4, 4, 3), 200.0), r"range=\[200, 200\]"),
        (np.full((2, 4, 4, 3), 300), r"in \[0, 255\]"),
        (np.zeros((2, 3, 4, 4), "uint8"), r"shape=\(2, 3, 4, 4\)"),
    ],
)
def test_fit_rejects_invalid_images(x, message):
    model = build_model()
    model.compile()
    for data in (x, ((batch,) for batch in [x])):
        with pytest.raises(DataError, match=message):
            model.fit(data)


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("cifar_ebm", 34_833_408),
        ("celeba_ebm", 26_241_024),
        ("lsun_church64_ebm", 19_153_664),
        ("lsun_bedroom64_ebm", 19_153_664),
        ("lsun_church128_ebm", 29_119_232),
        ("lsun_bedroom128_ebm", 71_904_512),
    ],
)
def test_paper_recipe_parameter_counts(name, count):
    model = kzoo.recipes.get(name).model.build()
    assert sum(np.prod(v.shape) for v in model.trainable_variables) == count
