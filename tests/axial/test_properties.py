"""Properties of the Axial Transformer that are independent of its weights."""

import itertools
import logging
import math

import keras
import numpy as np
import pytest
from keras import ops

import kzoo
from kzoo.core.errors import ConfigError, DataError
from kzoo.core.noise import Noise
from kzoo.core.state import snapshot_values
from kzoo.models import AxialTransformer, AxialTransformerConfig

STACKED = {"channel_mode": "stacked", "encoder_blocks": 0}


def build_model(ema_decay=None, **overrides):
    config = AxialTransformerConfig(
        image_size=(3, 4),
        num_values=5,
        width=8,
        num_heads=2,
        encoder_blocks=2,
        outer_blocks=2,
        inner_blocks=1,
        residual_init_scale=1,
        logits_init_scale=4,
    )
    return AxialTransformer(config.override(overrides), seed=0, ema_decay=ema_decay)


def make_images(model, count=4):
    shape = count, *model.config.image_shape
    return np.random.default_rng(0).integers(0, model.config.num_values, shape, "uint8")


def compute_logits(model, images):
    return ops.convert_to_numpy(model.compiled_method("call")(ops.array(images)))


def sample_gumbel(model, count):
    shape = count, *model.config.image_shape, model.config.num_values
    return np.random.default_rng(1).gumbel(size=shape).astype("float32")


@pytest.mark.parametrize("mode", [{}, STACKED], ids=["encoder", "stacked"])
def test_each_value_affects_exactly_the_later_logits(mode):
    model = build_model(image_size=4, **mode)
    images = make_images(model, 1).repeat(49, axis=0)
    for index, (c, r, w) in enumerate(np.ndindex(3, 4, 4)):
        images[index + 1, r, w, c] = (images[0, r, w, c] + 1) % 5
    logits = np.moveaxis(compute_logits(model, images), 3, 1).reshape(49, 48, 5)
    differences = np.abs(logits[1:] - logits[0]).max(-1)
    later = ~np.tri(48, dtype=bool)
    assert differences[~later].max() < 1e-5
    # A change of 1/255 in the encoder's input has a small effect, but never exactly zero.
    assert differences[later].min() > 0


@pytest.mark.once
class TestBackendIndependent:
    @pytest.mark.parametrize("mode", [{}, STACKED], ids=["encoder", "stacked"])
    def test_probabilities_sum_to_one_and_match_sample_frequencies(self, mode):
        model = build_model(
            image_size=2, image_channels=2, num_values=2, logits_init_scale=1, **mode
        )
        all_images = np.array(list(itertools.product([0, 1], repeat=8))).reshape(-1, 2, 2, 2)
        p = 2 ** (-8 * model.bits_per_dim(all_images))
        assert p.sum() == pytest.approx(1, abs=1e-5)
        indices = model.sample(4000).reshape(-1, 8) @ 2 ** np.arange(8)[::-1]
        counts = np.bincount(indices, minlength=256)
        assert np.all(np.abs(counts - 4000 * p) < 5 * np.sqrt(4000 * p) + 2)

    def test_untrained_model_has_eight_bits_per_dim(self):
        model = build_model(num_values=256, residual_init_scale=1e-10, logits_init_scale=1e-10)
        np.testing.assert_allclose(model.bits_per_dim(make_images(model)), 8, atol=1e-3)

    @pytest.mark.parametrize(
        "overrides", [{}, {"given_channels": 1}, STACKED | {"given_channels": 2}]
    )
    def test_mean_training_loss_equals_bits_per_dim(self, overrides, monkeypatch):
        model, losses = build_model(**overrides), []
        model.compile(keras.optimizers.SGD(0.0))
        images, predicted_count = make_images(model), 3 - model.config.given_channels
        for channel in range(predicted_count):
            monkeypatch.setattr(
                Noise,
                "integers",
                lambda self, name, count, c=channel: self.keys[:, 0] * 0 + c % count,
            )
            model.make_train_function(force=True)
            losses += model.fit(images, verbose=0).history["loss"]
        bits = model.bits_map(images)
        assert bits.shape == (4, 3, 4, predicted_count)
        assert np.mean(losses) == pytest.approx(bits.mean(), rel=1e-5)
        all_bits = build_model(**overrides | {"given_channels": 0}).bits_map(images)
        np.testing.assert_allclose(bits, all_bits[..., -predicted_count:], atol=1e-5)

    def test_results_are_independent_of_batch(self):
        model = build_model()
        images = make_images(model, 7)
        expected = model.bits_per_dim(images)
        np.testing.assert_allclose([model.bits_per_dim(x[None])[0] for x in images], expected, 1e-5)
        model.compile(micro_batch_size=2)
        np.testing.assert_allclose(model.bits_per_dim(images), expected, 1e-5)
        for size in (3, 7):
            logs = model.evaluate(images, batch_size=size, return_dict=True, verbose=0)
            assert logs["bits_per_dim"] == pytest.approx(expected.mean(), rel=1e-5)
        np.testing.assert_array_equal(model.sample(5, seed=3)[:2], model.sample(2, seed=3))

    @pytest.mark.parametrize(
        "overrides",
        [
            {"image_size": (1, 4)},
            {"image_size": (4, 1)},
            {"image_size": 1},
            {"image_channels": 1},
            {"encoder_blocks": 0, "outer_blocks": 0, "inner_blocks": 0},
            {"outer_blocks": 4, "inner_blocks": 2} | STACKED,
        ],
    )
    def test_cached_sampler_matches_naive_sampler(self, overrides):
        model = build_model(**overrides)
        noise, (height, width, channels) = sample_gumbel(model, 3), model.config.image_shape
        naive = np.zeros((3, height, width, channels), "uint8")
        for c, r, w in np.ndindex(channels, height, width):
            naive[:, r, w, c] = (compute_logits(model, naive) + 0.8 * noise)[:, r, w, c].argmax(-1)
        np.testing.assert_array_equal(model.sample(3, temperature=0.8, gumbel=noise), naive)
        greedy = model.sample(3, temperature=0)
        np.testing.assert_array_equal(compute_logits(model, greedy).argmax(-1), greedy)

    @pytest.mark.parametrize("mode", [{}, STACKED], ids=["encoder", "stacked"])
    @pytest.mark.parametrize(("rows", "channels"), [(2, 0), (0, 1), (1, 2), (3, 0)])
    def test_completion_retains_and_conditions_on_known_values(self, mode, rows, channels):
        model = build_model(**mode)
        images, noise = make_images(model), sample_gumbel(model, 4)
        actual = model.complete(images, rows, channels, gumbel=noise)
        expected = images.copy()
        sampled = np.s_[:, rows:, :, channels:]
        expected[sampled] = (compute_logits(model, actual) + noise).argmax(-1)[sampled]
        np.testing.assert_array_equal(actual, expected)

    @pytest.mark.parametrize("mode", [{}, STACKED], ids=["encoder", "stacked"])
    def test_learns_conditional_distribution(self, mode):
        model = build_model(image_size=2, image_channels=2, **mode)
        labels = np.arange(16) % 2
        images = np.full((16, 2, 2, 2), 4) * labels[:, None, None, None]
        condition = np.eye(8)[labels]
        model.compile(keras.optimizers.Adam(0.02))
        model.fit((images, 5 * condition), epochs=40, verbose=0)
        np.testing.assert_array_equal(
            model.sample(16, temperature=0, condition=5 * condition), images
        )
        assert model.bits_per_dim(images, 5 * condition).max() < 0.1

    def test_inference_uses_ema_and_changes_no_variable(self):
        model = build_model(ema_decay=0.9)
        model.compile(keras.optimizers.Adam(0.1))
        images = make_images(model)
        model.fit(images, verbose=0)
        np.testing.assert_allclose(
            *(snapshot_values(x)[0] for x in (model.average.weights, model.average.sources())),
            atol=1e-6,
        )
        model.fit(images, epochs=3, verbose=0)
        before, averaged = snapshot_values(model.variables), model.averaged()
        np.testing.assert_equal(model.sample(2), averaged.sample(2))
        np.testing.assert_equal(model.bits_map(images), averaged.bits_map(images))
        assert model.pictures(2, 0, images).keys() == {
            "samples",
            "samples_0.99",
            "completions",
            "bits",
        }
        np.testing.assert_equal(snapshot_values(model.variables), before)

    @pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
    def test_sampler_is_recorded_without_an_eager_fallback(self, dtype, monkeypatch, caplog):
        monkeypatch.setattr(logging.getLogger("kzoo"), "propagate", True)
        caplog.set_level(logging.DEBUG, "kzoo")
        model = AxialTransformer(build_model().config, seed=0, dtype=dtype)
        noise = sample_gumbel(model, 8)
        samples = model.sample(8, gumbel=noise)
        expected = (compute_logits(model, samples) + noise).argmax(-1)
        assert np.mean(samples == expected) > (0.999 if dtype == "float32" else 0.95)
        assert "runs eagerly" not in caplog.text

    def test_video_model_requires_conditioning_frames(self):
        model = build_model(image_channels=5, given_channels=2)
        images = make_images(model)
        np.testing.assert_array_equal(model.complete(images)[..., :2], images[..., :2])
        assert model.pictures(2, 0, images).keys() == {"completions", "bits"}
        with pytest.raises(ConfigError, match="does not predict its first 2"):
            model.sample(1)

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda m: build_model(num_heads=3), "multiple of `num_heads`"),
            (lambda m: build_model(outer_blocks=3), "`outer_blocks` must be even.*outer_blocks=3"),
            (
                lambda m: build_model(channel_mode="stacked"),
                "`encoder_blocks` must be 0.*encoder_blocks=2",
            ),
            (lambda m: build_model(given_channels=3), "`given_channels` must be less than"),
            (lambda m: m.sample(1, temperature=-1), "temperature=-1"),
            (lambda m: m.complete(make_images(m), rows=4), "from 0 to 3.*rows=4"),
            (lambda m: m.bits_per_dim(make_images(m) / 4), "must be integers"),
            (lambda m: m.bits_per_dim(make_images(m) + 1), "from 0 to 4"),
            (lambda m: m.bits_per_dim(make_images(m)[0]), r"shape.*\(3, 4, 3\)"),
            (lambda m: m.sample(2, condition=np.zeros((3, 8))), "`condition` must have shape"),
        ],
    )
    def test_rejects_invalid_arguments(self, call, message):
        with pytest.raises((ConfigError, DataError), match=message):
            call(build_model())

    @pytest.mark.parametrize(
        ("name", "count"), [("imagenet32_axial", 341_178_112), ("imagenet64_axial", 606_161_152)]
    )
    def test_paper_recipe_parameter_counts(self, name, count):
        # The count is a quadratic in the width, so three narrow models determine it.
        config = kzoo.recipes.get(name).model
        narrow = [config.override({"width": width}).build() for width in (16, 32, 48)]
        counts = [sum(math.prod(v.shape) for v in model.trainable_variables) for model in narrow]
        assert round(np.polyval(np.polyfit([16, 32, 48], counts, 2), config.width)) == count


def test_micro_batches_match_full_batch_with_dropout():
    def train_model(size):
        model = build_model(dropout=0.3, encoder_blocks=0, outer_blocks=0)
        model.compile(keras.optimizers.SGD(0.1), micro_batch_size=size)
        loss = model.fit(make_images(model, 6), shuffle=False, verbose=0).history["loss"]
        return np.concatenate(
            [loss, *(x.ravel() for x in snapshot_values(model.trainable_variables))]
        )

    np.testing.assert_allclose(train_model(2), train_model(6), atol=1e-5)
