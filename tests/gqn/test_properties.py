"""Properties of the GQN for any weights. The reference cases test the values on each backend."""

import keras
import numpy as np
import pytest
from keras import ops
from scipy import stats

import kzoo
from kzoo.core.errors import DataError
from kzoo.core.noise import Noise, make_seed_key
from kzoo.data.cubes import Cubes
from kzoo.models.gqn.episodes import normalize_pixels, quantize_pixels, sample_episode
from kzoo.models.gqn.network import DecoderOutput, compute_kl

once = pytest.mark.once
CONFIG = kzoo.models.GQNConfig(
    image_size=8,
    decoder_steps=2,
    state_width=4,
    latent_width=2,
    canvas_width=5,
    scene_width=6,
    max_views=4,
)
IMAGES, VIEWPOINTS = Cubes().draw(np.arange(6), 8, np.tile(np.arange(4), (6, 1)))
NOISE = np.random.default_rng(0).standard_normal((6, *CONFIG.noise_shape), "float32")
to_numpy = ops.convert_to_numpy


def build_model(**overrides):
    model, rng = CONFIG.override(overrides).build(seed=0), np.random.default_rng(0)
    for variable in model.trainable_variables:
        variable.assign(0.2 * rng.standard_normal(variable.shape))
    return model


def run_decoder(model, noise=NOISE, x=None, **options):
    r, v = model.encode(IMAGES[:, 1:], VIEWPOINTS[:, 1:]), VIEWPOINTS[:, 0]
    x = None if x is None else normalize_pixels(x)
    result = model.decoder.apply(ops.array(r), ops.array(v), ops.array(noise), x, **options)
    return DecoderOutput(*(None if x is None else to_numpy(x) for x in result))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_representations_are_additive_and_rendering_is_batch_invariant():
    model = build_model()
    representations = model.encode(IMAGES, VIEWPOINTS)
    assert_close(model.encode(IMAGES[:, ::-1], VIEWPOINTS[:, ::-1]), representations)
    assert_close(
        sum(model.encode(IMAGES[:, views], VIEWPOINTS[:, views]) for views in ([0], [1, 2, 3])),
        representations,
    )

    batched = model.render(representations, VIEWPOINTS, seed=None)
    assert batched.shape == IMAGES.shape
    poses = np.tile(VIEWPOINTS[4], (9, 1))  # 36 poses need two batches
    repeated = model.render(representations[4], poses, seed=None)
    np.testing.assert_allclose(repeated[-4:], batched[4], atol=1)
    predicted = model.predict((IMAGES, VIEWPOINTS, VIEWPOINTS[:, 2]), verbose=0)
    np.testing.assert_allclose(quantize_pixels(predicted), batched[:, 2], atol=1)


@once
def test_generation_is_independent_of_inference_cores_and_later_noise():
    model = build_model()
    before = run_decoder(model, read_step=model.decoder.read_image)
    for layer in (*model.decoder.inferences, model.decoder.posterior):
        layer.set_weights([np.full_like(w, np.nan) for w in layer.get_weights()])
    after = run_decoder(
        model, NOISE * np.float32([1, -1])[:, None, None, None], read_step=model.decoder.read_image
    )
    np.testing.assert_equal(after.prior, before.prior)
    np.testing.assert_equal(after.mean[:, 0], before.mean[:, 0])
    assert not np.allclose(after.mean[:, 1], before.mean[:, 1])
    assert_close(before.prior[:, 0] - model.decoder.prior.bias.numpy(), 0)


@once
def test_posterior_latents_reproduce_reconstruction():
    model = build_model()
    result = run_decoder(model, x=IMAGES[:, 0])
    (mu_p, lambda_p), (mu_q, lambda_q) = (np.split(x, 2, -1) for x in result[1:])
    z = mu_q + np.exp(lambda_q / 2) * NOISE
    assert_close(run_decoder(model, (z - mu_p) / np.exp(lambda_p / 2)).mean, result.mean)


@once
def test_equal_cores_match_shared_core_and_unit_pool_matches_tower():
    shared, separate = build_model(share_generator=True, share_inference=True), build_model()
    separate.encoder.set_weights(shared.encoder.get_weights())
    for name in ("prior", "posterior", "to_rgb", "generators", "inferences"):
        source = keras.tree.flatten(getattr(shared.decoder, name))[0]
        for layer in keras.tree.flatten(getattr(separate.decoder, name)):
            layer.set_weights(source.get_weights())
    assert_close(*(run_decoder(model, x=IMAGES[:, 0]).mean for model in (shared, separate)))
    np.testing.assert_equal(
        run_decoder(build_model(encoder="pool", pool_window="one")), run_decoder(build_model())
    )


@once
@pytest.mark.parametrize("state", ["updated", "previous"])
def test_only_updated_state_sees_target_at_first_step_and_trains_all_weights(state):
    model, updated = build_model(posterior_state=state), state == "updated"
    first_posteriors = [run_decoder(model, x=IMAGES[:, view]).posterior[:, 0] for view in (0, 1)]
    assert np.array_equal(*first_posteriors) != updated
    gradients, _ = model.compute_elbo_gradients(
        *model.sample_training_episode(ops.array(IMAGES), ops.array(VIEWPOINTS))
    )
    assert all(to_numpy(g).any() for g in gradients) == updated


@once
def test_kl_matches_monte_carlo_estimate():
    rng = np.random.default_rng(0)
    p, q = rng.standard_normal((2, 1, 1, 1, 1, 4), "float32") / 2
    normal = [stats.norm(x.ravel()[:2], np.exp(x.ravel()[2:] / 2)) for x in (p, q)]
    z = normal[1].rvs((200_000, 2), rng)
    estimate = (normal[1].logpdf(z) - normal[0].logpdf(z)).sum(1).mean()
    assert to_numpy(compute_kl(DecoderOutput(None, p, q), "log_var")).item() == pytest.approx(
        estimate, rel=0.02
    )
    assert to_numpy(compute_kl(DecoderOutput(None, p, p), "log_var")).item() == 0


@once
def test_two_loop_gradients_match_autodiff_and_ignore_unused_views():
    model = build_model()
    episode = model.sample_training_episode(ops.array(IMAGES), ops.array(VIEWPOINTS))
    episode = episode._replace(view_counts=ops.full((6,), 2, "int32"))

    def compute_loss():
        encode = model.encoder.prepare_forward(6, requires_grad=True)
        r = sum(
            encode(normalize_pixels(episode.images[:, i]), episode.viewpoints[:, i]) for i in (0, 1)
        )
        return model.compute_negative_elbo(episode, r, requires_grad=True)

    expected, expected_logs = model.gradients(compute_loss)
    actual, actual_logs = model.compute_elbo_gradients(*(ops.concatenate([x, x]) for x in episode))
    for a, b in zip(
        [*actual, *actual_logs.values()], [*expected, *expected_logs.values()], strict=True
    ):
        np.testing.assert_allclose(to_numpy(a), to_numpy(b), rtol=1e-3, atol=1e-4)


@once
def test_episode_sampling_matches_paper_distribution():
    count, config = 3000, CONFIG.override({"max_views": 3})
    noise = Noise.of(ops.array(make_seed_key(0)), ops.arange(count, dtype="int32"))
    labels = ops.array(np.tile(np.arange(5, dtype="uint8")[:, None], (count, 1, 1)))
    episode = sample_episode(labels, labels, noise, noise, config)
    context, query = to_numpy(episode.images)[..., 0], to_numpy(episode.query_image)[:, 0]
    np.testing.assert_equal(to_numpy(episode.viewpoints)[..., 0], context)
    assert all(len(set(row)) == 3 for row in context)
    for values in (to_numpy(episode.view_counts) - 1, 5 * context[:, 0] + query):
        assert stats.chisquare(np.bincount(values)).pvalue > 0.001
    assert set(to_numpy(episode.view_counts)) == {1, 2, 3}


@once
def test_results_are_independent_of_batch_and_micro_batch_size():
    def train_model(micro_batch_size):
        model = build_model()
        model.compile(keras.optimizers.SGD(1e-3), micro_batch_size=micro_batch_size)
        model.fit(IMAGES, VIEWPOINTS, epochs=2, verbose=0)
        return model

    model = train_model(None)
    for a, b in zip(train_model(2).get_weights(), model.get_weights(), strict=True):
        assert_close(a, b)
    expected, actual = (
        model.evaluate(IMAGES, VIEWPOINTS, n, verbose=0, return_dict=True) for n in (6, 4)
    )
    assert actual == pytest.approx(expected, rel=1e-5)


@once
def test_uncertainty_and_surprise():
    model = build_model()
    r, pose = model.encode(IMAGES[0], VIEWPOINTS[0]), VIEWPOINTS[0, 0]
    std = model.uncertainty(r, pose, samples=3)
    samples = [model.render(r, pose, seed) for seed in range(3)]
    unclipped = (np.min(samples, 0) > 0) & (np.max(samples, 0) < 255)
    assert unclipped.any()
    np.testing.assert_allclose(std[unclipped], np.std(samples, 0, ddof=1)[unclipped], atol=0.7)
    surprise = model.surprise(r, IMAGES[1], VIEWPOINTS[1])
    assert surprise.shape == (4,)
    assert (surprise > 0).all()
    np.testing.assert_equal(model.render(r, pose, stages=True)[-1], samples[0])
    assert model.reconstruct(r, IMAGES[0, 0], pose).shape == (8, 8, 3)


@once
def test_pixels_round_trip_and_parameter_count_matches_reference():
    np.testing.assert_equal(
        quantize_pixels(to_numpy(normalize_pixels(np.arange(256)))), np.arange(256)
    )
    config = kzoo.recipes.jaco_gqn().model.override(
        {"share_generator": True, "share_inference": True}
    )
    assert sum(np.prod(v.shape) for v in config.build().trainable_variables) == 15_940_009


@once
def test_rejects_invalid_inputs():
    model = build_model()
    model.compile("adam")
    r = model.encode(IMAGES[0], VIEWPOINTS[0])
    for call, message in [
        (lambda: model.fit(IMAGES), "viewpoints"),
        (lambda: model.fit(IMAGES[:, 0], VIEWPOINTS[:, 0]), "scenes, views, 8, 8, 3"),
        (lambda: model.fit(IMAGES / 255, VIEWPOINTS), "integers"),
        (lambda: model.encode(IMAGES[0], VIEWPOINTS[0, :2]), r"must have shape \(4, 7\)"),
        (lambda: model.render(r, [np.nan] * 7), "finite"),
        (lambda: model.render(IMAGES[0], VIEWPOINTS[0]), "`code` must have shape"),
    ]:
        with pytest.raises(DataError, match=message):
            call()
