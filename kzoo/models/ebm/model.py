"""The recovery-likelihood energy model: its training step and its sampler."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.layers import RandomFlip
from tqdm.auto import tqdm

from kzoo.core import parallel
from kzoo.core.backend import Tensor
from kzoo.core.divergence import StopOnDivergence
from kzoo.core.errors import ConfigError, DivergedError
from kzoo.core.limits import validate_sample_count
from kzoo.core.logs import Logs, MaskedMean
from kzoo.core.model import UPDATE_LOGS, Model, portable
from kzoo.core.noise import Noise, make_seed_key
from kzoo.core.pixels import to_signed_unit, to_uint8, validate_images
from kzoo.models.ebm.config import RecoveryEBMConfig
from kzoo.models.ebm.diffusion import Diffusion, Energy, gather_coefficients
from kzoo.models.ebm.network import EnergyNetwork
from kzoo.models.ebm.spectral import CONVERGENCE_ITERATIONS, SingularVectors
from kzoo.visualization import make_grid

LEVEL_LOGS = ("displacement", "level_loss", "energy")
"""Logged for each level: the means of ‖x_neg - x_next‖, of |loss term| and of |f| on the data."""

_MAX_PREVIEW_LEVELS = 13
_MAX_PREVIEW_ROWS = 8


@keras.saving.register_keras_serializable("kzoo")
class RecoveryEBM(Model):
    """Diffusion recovery likelihood (Gao et al., 2021): an energy-based image generator.

    One network models the log-density of images at each of T noise levels. Training contrasts a
    noisy image with one that a short Langevin chain recovers from the next noisier level.
    Sampling runs such chains from white noise down to level 0.

    `fit` and `evaluate` take `(batch, height, width, channels)` images, as integers from 0 to
    255 or floats from -1 to 1. Labels are ignored.
    """

    config_class = RecoveryEBMConfig
    config: RecoveryEBMConfig

    def create_layers(self, rng: np.random.Generator) -> None:
        self.network = EnergyNetwork(self.config, rng, self.dtype_policy.name)
        self.diffusion = Diffusion(self.config)
        self.flip = RandomFlip("horizontal", data_format="channels_last", dtype="float32")
        self.flip.built = True

    @portable
    def train_step(self, images: Tensor) -> Logs:
        """Contrasts data with images recovered from noise (the paper's Algorithm 1)."""
        x = to_signed_unit(images, self.config.image_shape)
        noise, batch_size = self.noise(x.shape[0]), self.piece_size(x.shape[0])
        if self.config.random_flip:
            flips = noise.uniform("flip", (1, 1, 1)) < 0.5
            x = self.flip.transform_images(x, {"flips": flips, "input_shape": x.shape})
        vectors = self.network.compute_singular_vectors(store=True)
        frozen_energy = self.network.prepare_energy(vectors, batch_size, constant_weights=True)

        def make_loss(x: Tensor, keys: Tensor) -> Callable[[], tuple[Tensor, Logs]]:
            return self.make_loss(x, Noise(keys), vectors, frozen_energy, training=True)

        table_shape = len(LEVEL_LOGS) + 1, self.config.num_noise_levels
        gradients, logs = self.gradients_in_pieces(
            make_loss, [x, noise.keys], recovery_error=(), by_level=table_shape
        )
        return _unpack_logs(**logs) | self.descend(gradients)

    @portable
    def test_step(self, images: Tensor) -> Logs:
        """Computes the training loss, without flips or dropout."""
        x = to_signed_unit(images, self.config.image_shape)
        vectors = self.network.compute_singular_vectors()
        frozen_energy = self.network.prepare_energy(vectors, x.shape[0], constant_weights=True)
        noise = self.noise(x.shape[0], training=False)
        loss, logs = self.make_loss(x, noise, vectors, frozen_energy, training=False)()
        return _unpack_logs(loss=loss, **logs)

    def make_loss(
        self,
        x: Tensor,
        noise: Noise,
        singular_vectors: SingularVectors,
        frozen_energy: Callable[[Tensor], Energy],
        training: bool,
    ) -> Callable[[], tuple[Tensor, Logs]]:
        """Runs the chain for clean images `x`, and returns the loss as a function of the weights.

        The loss is the mean of w_t (f(y_neg, t) - f(y_pos, t)). The estimator treats the chain's
        samples as constants, so the chain runs on `frozen_energy`.
        """
        config, diffusion, batch_size = self.config, self.diffusion, x.shape[0]
        t = noise.integers("t", config.num_noise_levels)
        if config.pixel_noise:
            x = x + config.pixel_noise * noise.normal("pixels", config.image_shape)
        x_pos, x_next = diffusion.sample_pair(x, t, noise)
        chain_args = config.langevin_noise_scale, config.langevin_steps, training
        x_neg = diffusion.run_chain(frozen_energy(t), x_next, t, noise, *chain_args)
        a = gather_coefficients(diffusion.input_scale, t)
        y_pos, y_neg = a * x_pos, a * x_neg
        displacement = ops.sqrt(ops.sum(ops.square(x_neg - x_next), axis=(1, 2, 3)))
        recovery_error = ops.mean(ops.square(y_neg - y_pos))

        def compute_loss() -> tuple[Tensor, Logs]:
            prepare = functools.partial(self.network.prepare_energy, singular_vectors)
            if config.normalization == "batch" or (training and config.dropout):
                energy = prepare(batch_size, constant_weights=False)(t)
                f_pos = energy(y_pos, noise.fold("data") if training else None)
                f_neg = energy(y_neg, noise.fold("model") if training else None)
            else:  # a single call halves the compilation time
                energy = prepare(2 * batch_size, constant_weights=False)(ops.concatenate([t, t]))
                f_pos, f_neg = ops.split(energy(ops.concatenate([y_pos, y_neg]), None), 2)
            terms = gather_coefficients(diffusion.loss_weight, t)[:, 0, 0, 0] * (f_neg - f_pos)
            rows = ops.stack([displacement, ops.abs(terms), ops.abs(f_pos), ops.ones_like(terms)])
            levels = ops.one_hot(t, config.num_noise_levels, dtype="float32")
            by_level = ops.mean(rows[:, :, None] * levels, axis=1)
            return ops.mean(terms), {"recovery_error": recovery_error, "by_level": by_level}

        return compute_loss

    def call(self, images: Tensor) -> Tensor:
        """Returns `log_density` of clean `images` at level 0, `(batch,)`. Higher is more likely."""
        y = to_signed_unit(images, self.config.image_shape) * float(self.diffusion.input_scale[0])
        return self.log_density(y, ops.zeros_like(y[:, 0, 0, 0], "int32"))

    def log_density(self, y: Tensor, t: Tensor) -> Tensor:
        """Returns f(y, t), `(batch,)`: the negative energy times the squared step size."""
        vectors = self.network.compute_singular_vectors()
        energy = self.network.prepare_energy(vectors, y.shape[0] or 1, constant_weights=False)(t)
        return energy(y, None)

    def sample(self, count: int, seed: int = 0, **options: Any) -> np.ndarray:
        """Generates `(count, height, width, channels)` uint8 images. See `sample_levels`."""
        return self._generate_images(count, seed, 1, **options)[0]

    def sample_levels(self, count: int, seed: int = 0, **options: Any) -> np.ndarray:
        """Generates images and returns them at every noise level (the paper's Algorithm 2).

        Sampling uses the EMA weights if the model has them, and changes no variable. Without
        batch norm, image `i` of a seed is the same, up to rounding, for any count and backend.

        Args:
            count: The number of images.
            seed: The seed of the sampling noise.
            **options: `steps` and `noise_scale` override the config's values for the chain (the
                authors evaluate with a scale of 0.99). `progress=False` hides the progress bar.

        Returns:
            `(T + 1, count, height, width, channels)` uint8, from level 0 to the initial noise.
        """
        return self._generate_images(count, seed, self.config.num_noise_levels + 1, **options)

    def _generate_images(
        self,
        count: int,
        seed: int,
        output_levels: int,
        steps: int | None = None,
        noise_scale: float | None = None,
        progress: bool = True,
    ) -> np.ndarray:
        """Returns `(output_levels, count, height, width, channels)` uint8, from level 0 upward."""
        validate_sample_count(count, (output_levels, *self.config.image_shape))
        if seed < 0:
            raise ConfigError(f"`seed` must be non-negative. Received: seed={seed}.")
        overrides = {"sampling_steps": steps, "langevin_noise_scale": noise_scale}
        config = self.config.override({k: v for k, v in overrides.items() if v is not None})
        level_count, key = config.num_noise_levels, ops.array(make_seed_key(seed))
        steps = config.langevin_steps if config.sampling_steps is None else config.sampling_steps
        chain_args = ops.array(config.langevin_noise_scale, "float32"), ops.array(steps, "int32")
        sample_initial_noise = self.compiled_method("sample_initial_noise")
        denoise_level = self.compiled_method("denoise_level", averaged=True)
        # The chain stores few activations, so its batches can be large.
        batches = parallel.split_across_devices(count, 4 * self.piece_size(64))
        images = np.empty((output_levels, count, *config.image_shape), "uint8")
        total = len(batches) * level_count
        bar = tqdm(total=total, desc="sampling", leave=False, delay=10, disable=not progress)

        def generate_batch(batch: np.ndarray) -> list[np.ndarray]:
            indices, outputs = ops.array(batch, "int32"), []
            x = sample_initial_noise(key, indices)
            for level in reversed(range(level_count + 1)):
                if level < level_count:
                    x = denoise_level(x, ops.array(level, "int32"), key, indices, *chain_args)
                    bar.update()
                values = ops.convert_to_numpy(x)
                if not np.isfinite(values).all():
                    raise DivergedError(f"The sampling chain diverged at level {level}.")
                if level < output_levels:
                    outputs.append(to_uint8(values))
            return outputs[::-1]

        with bar:
            results = parallel.spread(generate_batch, batches)
            for batch, outputs in zip(batches, results, strict=True):
                images[:, batch] = outputs
        return images

    def sample_initial_noise(self, key: Tensor, indices: Tensor) -> Tensor:
        """Returns x_T for the samples with `indices`, `(batch,)`."""
        return Noise.of(key, indices).normal("start", self.config.image_shape)

    def denoise_level(
        self, x: Tensor, level: Tensor, key: Tensor, indices: Tensor, scale: Tensor, steps: Tensor
    ) -> Tensor:
        """Samples `level` from `x` at `level + 1`, with `steps` steps and noise scale `scale`."""
        t = ops.broadcast_to(level, indices.shape)
        vectors = self.network.compute_singular_vectors()
        energy = self.network.prepare_energy(vectors, x.shape[0], constant_weights=True)(t)
        noise = Noise.of(key, indices).fold(level)
        return self.diffusion.run_chain(energy, x, t, noise, scale, steps)

    def log_names(self) -> Sequence[str]:
        levels = range(self.config.num_noise_levels)
        by_level = [f"{name}_{t}" for name in LEVEL_LOGS for t in levels]
        return ["loss", "recovery_error", *UPDATE_LOGS, *by_level]

    def pictures(self, count: int, seed: int = 0, examples: Any = None) -> dict[str, np.ndarray]:
        """Returns previews: a grid of samples, and the first samples from noise to level 0."""
        levels = self.sample_levels(count, seed)
        column_count = min(len(levels), _MAX_PREVIEW_LEVELS)
        indices = np.linspace(0, len(levels) - 1, column_count).round().astype(int)
        columns = levels[indices[::-1], :_MAX_PREVIEW_ROWS]
        cells = columns.swapaxes(0, 1).reshape(-1, *self.config.image_shape)
        return {"samples": make_grid(levels[0]), "levels": make_grid(cells, column_count)}

    def divergence_stop(self) -> StopOnDivergence:
        return StopOnDivergence(self.config.loss_limit, self.config.negative_loss_patience)

    def check_inputs(self, x: Any) -> None:
        validate_images(x, self.config.image_shape)

    check_call_inputs = check_inputs

    def bytes_per_example(self) -> int:
        config = self.config
        # For backpropagation, a block stores about this many copies of its features.
        copies = 8 + 2 * bool(config.dropout) + 4 * (config.activation == "swish")
        copies += 8 * (config.normalization != "none")
        floats = 0
        for size, multiplier in zip(config.stage_sizes, config.width_multipliers, strict=True):
            pixels, width = math.prod(size), config.width * multiplier
            floats += pixels * width * copies
            if config.attention and max(size) == 16:
                floats += pixels * (10 * width + 3 * pixels)
        return 4 * 2 * floats * config.blocks_per_stage  # float32, for both data and samples

    def couples_examples(self) -> bool:
        return self.config.normalization == "batch"

    def settle(self) -> None:
        self.network.compute_singular_vectors(CONVERGENCE_ITERATIONS, store=True)


def _unpack_logs(by_level: Tensor, **scalars: Tensor) -> Logs:
    """Expands `by_level`: one row for each of `LEVEL_LOGS`, then each level's batch fraction."""
    *rows, fractions = (ops.unstack(row) for row in ops.unstack(by_level))
    return scalars | {
        f"{name}_{t}": MaskedMean(mean, fractions[t])
        for name, row in zip(LEVEL_LOGS, rows, strict=True)
        for t, mean in enumerate(row)
    }
