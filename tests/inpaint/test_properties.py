"""Properties of the networks, masks and losses that are independent of the weights."""

import functools

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from PIL import Image
from skimage import metrics as skimage_metrics

import kzoo
from kzoo.core.compilation import compile_function
from kzoo.core.noise import Noise, make_seed_key
from kzoo.core.state import snapshot_values
from kzoo.models import ZoomToInpaintConfig
from kzoo.models.inpaint import losses
from kzoo.models.inpaint.attention import apply_attention, compute_attention_weights
from kzoo.models.inpaint.forward import inpaint_batch
from kzoo.models.inpaint.region import fits_region
from kzoo.models.inpaint.strokes import sample_masks
from kzoo.ops.image import make_resize_matrix
from tests.benchmarks.inpaint import random_vgg

TINY = ZoomToInpaintConfig(
    width=4, patch_size=8, sr_patch_size=4, depth=1, sr_blocks=1, vgg="none", window_size=64
)
RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (4, 16, 32, 3), "uint8")
to_numpy = ops.convert_to_numpy


def make_masks(count, size, large, seed=0):
    def sample(key):
        return sample_masks(Noise.of(key, ops.arange(count, dtype="int32")), size, large, None)

    return to_numpy(compile_function(sample)(ops.array(make_seed_key(seed))))[..., 0]


def compute_reference_attention(f, mask, size):
    """Computes the paper's attention for one image, with patches, loops and transposes."""
    g, grid_mask = (np.pad(x[1::2, 1::2], [(1, 1), (1, 1), (0, 0)]) for x in (f, mask))
    rows, columns = len(g) - 2, g.shape[1] - 2
    cells = [(i, j) for i in range(rows) for j in range(columns)]
    p, covered = (
        np.array([x[i : i + 3, j : j + 3].ravel() for i, j in cells]) for x in (g, grid_mask)
    )
    z = p @ p.T / np.linalg.norm(p, axis=1, keepdims=True)
    column_major = np.arange(len(cells)).reshape(rows, columns).T.ravel()
    for order in (np.arange(len(cells)), column_major) if size else ():
        padded = np.pad(z[np.ix_(order, order)], size // 2)
        shifted = (padded[t:, t:][: len(z), : len(z)] for t in range(size // 2 * 2 + 1))
        z[np.ix_(order, order)] = sum(shifted)
    e = np.where(covered.any(1), -np.inf, 10 * z)
    e = np.exp(e - e.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


@pytest.mark.once
@pytest.mark.parametrize(("size", "rows", "gain"), [(0, 8, 1), (3, 6, 1), (5, 2, 1), (3, 8, 1e4)])
def test_attention_matches_reference_and_preserves_unmasked_features(size, rows, gain):
    f = gain * 0.1 * np.random.default_rng(1).standard_normal((1, rows, 14, 3), "float32")
    mask = np.zeros((1, rows, 14, 1), "float32")
    mask[:, 1:4, 3:6] = 1
    inputs = ops.array(f), ops.array(mask), TINY.override({"propagation_size": size})
    expected = compute_reference_attention(f[0].astype(float), mask[0], size)
    np.testing.assert_allclose(
        to_numpy(ops.divide(*compute_attention_weights(*inputs)))[0], expected, atol=1e-5
    )
    np.testing.assert_equal(to_numpy(apply_attention(*inputs)) * (1 - mask), f * (1 - mask))


@pytest.mark.once
@pytest.mark.parametrize(("large", "mean", "std"), [(False, 0.058, 0.033), (True, 0.157, 0.082)])
def test_masked_fractions_match_paper(large, mean, std):
    samples = np.concatenate([make_masks(2, (256, 256), large, seed) for seed in range(100)])
    fractions = samples.mean(axis=(1, 2))
    assert set(np.unique(samples)) == {0, 1}
    assert len(set(fractions)) > 190
    assert fractions.mean() == pytest.approx(mean, abs=3 * std / np.sqrt(200))
    assert fractions.std() == pytest.approx(std, rel=0.15)


@pytest.mark.once
def test_masks_cover_wide_image_uniformly():
    fractions = make_masks(200, (16, 96), False).reshape(200, 16, 2, 48).mean(axis=(0, 1, 3))
    assert fractions[0] == pytest.approx(fractions[1], rel=0.25)


@pytest.mark.once
@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from(["cubic", "linear"]))
def test_resize_matches_pillow(input_size, output_size, method):
    row = np.random.default_rng(input_size).random((1, input_size), "float32")
    resample = Image.Resampling.BICUBIC if method == "cubic" else Image.Resampling.BILINEAR
    expected = np.asarray(Image.fromarray(row).resize((output_size, 1), resample))
    np.testing.assert_allclose(
        row @ make_resize_matrix(input_size, output_size, method).T, expected, atol=1e-5
    )


@pytest.mark.once
@given(st.integers(11, 40), st.integers(11, 40), st.floats(0.01, 1))
def test_psnr_and_ssim_match_scikit_image(height, width, noise):
    rng = np.random.default_rng(height)
    a = rng.random((height, width, 3))
    b = (a + noise * rng.standard_normal(a.shape)).clip(0, 1)
    gaussian = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 2}
    expected = skimage_metrics.structural_similarity(a, b, data_range=1, **gaussian)
    assert kzoo.metrics.ssim(a, b) == pytest.approx(expected, abs=1e-9)
    assert kzoo.metrics.psnr(a, b) == pytest.approx(skimage_metrics.peak_signal_noise_ratio(a, b))


def test_perceptual_loss_trains_keras_model():
    weights = random_vgg(depths=(2, 1), widths=(16, 16))
    vgg = kzoo.losses.Perceptual(layer="block2_conv1", size=8, weights=weights)
    x = IMAGES / np.float32(255)
    model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Conv2D(3, 1)])
    model.compile(keras.optimizers.Adam(0.05), vgg)
    history = model.fit(x, x, batch_size=3, epochs=8, verbose=0).history["loss"]
    assert history[-1] < 0.6 * history[0]
    x = ops.array(x)
    assert (
        float(compile_function(lambda x: vgg(x, x))(x)) == float(losses.compute_l1_loss(x, x)) == 0
    )
    assert float(losses.compute_gradient_loss(x + 0.25, x)) == pytest.approx(0, abs=1e-12)


@pytest.mark.once
class TestNetworks:
    def test_output_is_independent_of_masked_pixels_and_other_examples(self):
        model, mask = TINY.build(seed=0), make_masks(4, (16, 32), True)[..., None]
        expected = model.predict_on_batch([IMAGES, mask])
        perturbed = np.where(mask, 255 - IMAGES, IMAGES)
        np.testing.assert_allclose(
            model.predict_on_batch([perturbed[2:], mask[2:]]), expected[2:], atol=1e-6
        )
        np.testing.assert_allclose(expected * (1 - mask), IMAGES / 255 * (1 - mask), atol=1e-7)

    def test_super_resolution_with_zero_output_kernel_is_bicubic(self):
        outputs = TINY.override({"output_init_scale": 0}).build().preview(IMAGES, stage="sr")
        np.testing.assert_equal(outputs["result"], outputs["bicubic"])

    @pytest.mark.parametrize("mask_value", [0, 1])
    def test_empty_and_full_masks_train(self, mask_value):
        model = TINY.build(seed=0)
        model.compile("adam")
        model.fit(IMAGES, np.full(IMAGES.shape[:3], mask_value), verbose=0)
        assert all(np.isfinite(x).all() for x in model.get_weights())

    @pytest.mark.parametrize(
        ("learning_rates", "updated_group"), [((0.1, 0), "generator"), ((0, 0.1), "discriminator")]
    )
    def test_optimizers_update_only_their_group_and_evaluate_is_pure(
        self, learning_rates, updated_group
    ):
        model = TINY.build(seed=0)
        generator, discriminator = (keras.optimizers.SGD(float(x)) for x in learning_rates)
        group = {"generator": generator, "discriminator": discriminator}
        model.compile(kzoo.core.optimizers.OptimizerGroup(**group))
        biases = {
            name: [variable for variable in variables if variable.name == "bias"]
            for name, variables in model.parts().items()
        }
        model.fit(IMAGES, verbose=0)
        updated = [name for name in biases if any(x.any() for x in snapshot_values(biases[name]))]
        assert updated == [updated_group]
        before = model.get_weights()
        logs = [model.evaluate(IMAGES, batch_size=size, verbose=0) for size in (4, 3)]
        np.testing.assert_equal(model.get_weights(), before)
        np.testing.assert_allclose(*logs, rtol=1e-5)

    def test_discriminator_update_depends_only_on_hinge_loss_and_rate_ratio(self):
        def train_bias(overrides):
            model = TINY.override(overrides).build(seed=0)
            model.compile(keras.optimizers.SGD(0.1))
            model.fit(IMAGES, shuffle=False, verbose=0)
            return model.discriminator.convs[0].bias.numpy()

        scaled = train_bias({"gan_weight": 7, "l1_weight": 3, "discriminator_rate_share": 0.25})
        np.testing.assert_allclose(4 * scaled, train_bias({}), rtol=1e-4, atol=1e-9)

    def test_projection_normalizes_spectral_norms(self):
        discriminator = TINY.build(seed=0).discriminator
        for _ in range(100):
            discriminator.project_twice()
        for conv in discriminator.convs:
            kernel = conv.kernel.numpy()
            assert np.linalg.norm(kernel.reshape(-1, kernel.shape[3]), 2) == pytest.approx(1, 0.01)

    def test_masks_are_resampled_and_sr_micro_batches_match_full_batch(self):
        model = TINY.build(seed=0)
        model.compile(keras.optimizers.SGD(0.0), stage="coarse")
        assert len(set(model.fit(IMAGES, epochs=3, shuffle=False, verbose=0).history["l1"])) == 3
        models = [TINY.build(seed=0) for _ in range(2)]
        for model, size in zip(models, (None, 1), strict=True):
            model.compile("sgd", stage="sr", micro_batch_size=size)
            model.fit(IMAGES, shuffle=False, verbose=0)
        for expected, actual in zip(*(model.get_weights() for model in models), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-7)

    def test_parameter_counts_match_paper(self):
        model = kzoo.recipes.div2k_inpaint().build(compile=False)
        networks = model.coarse, model.sr, model.refine, model.discriminator
        sizes = [sum(np.prod(v.shape) for v in x.trainable_variables) for x in networks]
        assert sizes == [1_426_659, 446_659, 2_607_843, 4_308_160]


def test_recompiling_changes_stage():
    model = TINY.build(seed=0)
    for stage in ("sr", "coarse"):
        model.compile("sgd", stage=stage, micro_batch_size=2)
        model.fit(IMAGES, verbose=0)
    assert model.stage_steps.numpy().tolist() == [1, 0, 1, 0, 0]
    assert model.get_inference_stage() == "coarse"


@pytest.mark.parametrize("stage", [pytest.param("refine", marks=pytest.mark.once), "joint"])
def test_decoding_only_the_masked_region_matches_decoding_everything(stage):
    model = TINY.build(seed=0)
    image = ops.array(np.random.default_rng(0).random((1, 64, 80, 3), "float32"))
    compile_method = model.compiled_functions(averaged=False)
    inpaint_full, inpaint_region = (
        compile_method(functools.partial(inpaint_batch, stage, crop)) for crop in (False, True)
    )
    for top, left in [(0, 52), (46, 0), *((20 + i, 31 - i) for i in range(8))]:
        mask = np.zeros((1, 64, 80, 1), "float32")
        mask[:, top : top + 18, left : left + 28] = 1
        assert fits_region(mask[0, :, :, 0], TINY.depth)
        inputs = image, ops.array(mask)
        actual, expected = to_numpy(inpaint_region(*inputs)), to_numpy(inpaint_full(*inputs))
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    mask[:, top - 1] = mask[:, top]
    assert not fits_region(mask[0, :, :, 0], TINY.depth)
