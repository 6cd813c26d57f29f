"""The Generative Query Network: its ELBO, training step and inference methods."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.errors import ConfigError, DataError
from kzoo.core.inference import predict_in_batches, select_batch_size
from kzoo.core.logs import Logs
from kzoo.core.micro_batches import accumulate_gradients
from kzoo.core.model import Model, portable
from kzoo.core.noise import Noise
from kzoo.core.schedules import compute_progress
from kzoo.models.gqn.cameras import validate_viewpoints
from kzoo.models.gqn.config import GQNConfig
from kzoo.models.gqn.decoding import INFERENCE_BATCH_SIZE, decode_poses
from kzoo.models.gqn.episodes import (
    Episode,
    make_novel_view_episode,
    normalize_pixels,
    sample_episode,
    validate_views,
)
from kzoo.models.gqn.network import Decoder, Encoder, compute_kl
from kzoo.visualization import make_labeled_grid

_ELBO_LOGS = ("mse", "kl", "nll", "bits_per_dim")
_DEFAULT_SIGMA_STEPS = 160_000
_MAX_PREVIEW_SCENES = 8


@keras.saving.register_keras_serializable("kzoo")
class GQN(Model):
    """Renders a scene from a new viewpoint, conditioned on context views (Eslami et al., 2018).

    `fit` and `evaluate` take `(scenes, views, S, S, 3)` uint8 images as `x`, and their
    `(scenes, views, 7)` viewpoints as `y`. They sample contexts and queries, unless `x` and `y` are
    pairs `(context, query)`. The loss is the negative ELBO, in nats per image.

    A viewpoint is x, y, z, cos yaw, sin yaw, cos pitch, sin pitch. The inference methods take one
    scene, or a batch of scenes on a leading axis.
    """

    config_class = GQNConfig
    config: GQNConfig
    evaluation_logs = ("prior_mse",)

    def create_layers(self, rng: np.random.Generator) -> None:
        self.encoder = Encoder(self.config, rng, self.compute_dtype)
        self.decoder = Decoder(self.config, rng, self.compute_dtype)

    @portable
    def train_step(self, x: Any, y: Any) -> Logs:
        """Minimizes the negative ELBO, with one context size for the global batch."""
        episode = self.sample_training_episode(x, y)
        size = self.piece_size(episode.view_counts.shape[0])
        log_shapes = dict.fromkeys(("loss", *_ELBO_LOGS), ())
        gradients, logs = accumulate_gradients(
            self.compute_elbo_gradients, list(episode), size, self.trainable_variables, log_shapes
        )
        logs |= self.descend(gradients) | {"sigma": self.compute_sigma(self.steps_done.value)}
        return {name: logs[name] for name in self.log_names()}

    def sample_training_episode(self, x: Any, y: Any) -> Episode:
        count_noise = Noise.of(self.noise_key.value, ops.zeros((1,), "int32"))
        count_noise = count_noise.fold(self.steps_done.value)
        noise = self.noise(keras.tree.flatten(x)[0].shape[0])
        return sample_episode(x, y, noise, count_noise, self.config)

    def compute_elbo_gradients(self, *tensors: Tensor) -> tuple[list[Tensor], Logs]:
        """Returns the gradients, in `trainable_variables` order, and logs for an `Episode`.

        A loop of dynamic length cannot be differentiated. The decoder therefore computes ∂loss/∂r
        first, and a second loop encodes each view again to backpropagate it, without padding.
        """
        episode = Episode(*tensors)
        r = self.encode_context(episode)
        loss = functools.partial(self.compute_negative_elbo, episode, requires_grad=True)
        (*decoder_gradients, r_gradient), logs = self.gradients(
            loss, by=self.decoder.trainable_variables, inputs=[r], commit=False
        )
        encoder_variables = self.encoder.trainable_variables

        def add_view_gradients(index: Tensor, totals: list[Tensor]) -> list[Tensor]:
            def compute_surrogate() -> tuple[Tensor, Logs]:
                encode = self.encoder.prepare_forward(r.shape[0], requires_grad=True)
                return ops.sum(_encode_view(encode, episode, index) * r_gradient), {}

            gradients, _ = self.gradients(compute_surrogate, by=encoder_variables, commit=False)
            return [total + gradient for total, gradient in zip(totals, gradients, strict=True)]

        totals = [ops.zeros(v.shape) for v in encoder_variables]
        if encoder_variables:
            totals = backend.fori_loop(0, ops.max(episode.view_counts), add_view_gradients, totals)
        return [*totals, *decoder_gradients], logs

    def encode_context(self, episode: Episode) -> Tensor:
        """Returns the scene representation r = Σₖ f(xₖ, vₖ) over the context views."""
        batch_size = episode.view_counts.shape[0]
        encode = self.encoder.prepare_forward(batch_size, requires_grad=False)

        def add_view(index: Tensor, r: Tensor) -> Tensor:
            return r + _encode_view(encode, episode, index)

        zeros = ops.zeros((batch_size, *self.config.representation_shape))
        return backend.fori_loop(0, ops.max(episode.view_counts), add_view, zeros)

    def compute_negative_elbo(
        self, episode: Episode, r: Tensor, requires_grad: bool = False
    ) -> tuple[Tensor, Logs]:
        """Returns -log N(x | m, σ²) + Σₜ KL(qₜ ‖ pₜ) and its terms, as means over the scenes."""
        x, sigma = normalize_pixels(episode.query_image), self.compute_sigma(self.steps_done.value)
        v, dimensions = episode.query_viewpoint, math.prod(self.config.image_shape)
        output = self.decoder.apply(r, v, episode.noise, x, requires_grad=requires_grad)
        mse = ops.mean(ops.square(x - output.mean))
        nll = dimensions * (mse / (2 * sigma**2) + ops.log(sigma) + math.log(2 * math.pi) / 2)
        kl = ops.mean(ops.sum(compute_kl(output, self.config.kl_reading), axis=1))
        bits_per_dim = (nll + kl) / (dimensions * math.log(2)) + 8
        return nll + kl, dict(zip(_ELBO_LOGS, (mse, kl, nll, bits_per_dim), strict=True))

    def compute_sigma(self, step: Tensor) -> Tensor:
        """Returns the likelihood's standard deviation σ after `step` updates."""
        config = self.config
        progress = compute_progress(step, 0, config.sigma_steps or _DEFAULT_SIGMA_STEPS)
        return config.initial_sigma + (config.final_sigma - config.initial_sigma) * progress

    @portable
    def test_step(self, x: Any, y: Any) -> Logs:
        """Computes the training loss, and the mean squared error of a novel view's prior sample."""
        noise = self.noise(keras.tree.flatten(x)[0].shape[0], training=False)
        episode = sample_episode(x, y, noise, noise, self.config)
        loss, logs = self.compute_negative_elbo(episode, self.encode_context(episode))
        novel = make_novel_view_episode(x, y, noise, self.config)
        output = self.decoder.apply(self.encode_context(novel), novel.query_viewpoint, novel.noise)
        prior_mse = ops.mean(ops.square(output.mean - normalize_pixels(novel.query_image)))
        return {"loss": loss, "prior_mse": prior_mse, **logs}

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        """Maps (context images, context viewpoints, query viewpoints) to m, with latents of 0."""
        images, viewpoints, query_viewpoint = inputs
        batch_size, view_count = images.shape[:2]
        views = (ops.reshape(x, (-1, *x.shape[2:])) for x in (normalize_pixels(images), viewpoints))
        terms = self.encoder.prepare_forward(batch_size * view_count, requires_grad=True)(*views)
        terms = ops.reshape(terms, (batch_size, view_count, *self.config.representation_shape))
        r = ops.sum(terms, axis=1)
        return self.decoder.apply(r, query_viewpoint, None, requires_grad=True).mean

    # The inference methods use the EMA weights, if the model has them.

    def encode(self, images: Any, viewpoints: Any) -> np.ndarray:
        """Returns the scene representation of `(views, S, S, 3)` uint8 and `(views, 7)` inputs.

        The representation of several views is the sum of their individual representations.
        """
        images = validate_views(images, self.config, 1, 2)
        viewpoints = validate_viewpoints(viewpoints, images.shape[:-3])
        if images.ndim == 4:
            return self.encode(images[None], viewpoints[None])[0]
        scene_count, view_count = images.shape[:2]
        encode = self.compiled_method("_encode_batch", averaged=True)
        # Padding to `max_views` avoids a compilation for each view count.
        view_indices = np.arange(max(view_count, self.config.max_views)) % view_count

        def encode_batch(batch: np.ndarray) -> Tensor:
            padded = (ops.array(x[batch][:, view_indices]) for x in (images, viewpoints))
            return encode(*padded, ops.full(batch.shape, view_count, "int32"))

        batch_size = select_batch_size(scene_count, INFERENCE_BATCH_SIZE)
        return predict_in_batches(encode_batch, scene_count, batch_size)

    def _encode_batch(self, images: Tensor, viewpoints: Tensor, view_counts: Tensor) -> Tensor:
        return self.encode_context(Episode(images, viewpoints, view_counts, None, None, None))

    def render(
        self, code: Any, viewpoints: Any, seed: int | None = 0, stages: bool = False
    ) -> np.ndarray:
        """Samples views of a scene from the prior, as `(poses, S, S, 3)` uint8.

        Args:
            code: The scene representation that `encode` returns.
            viewpoints: `(poses, 7)`, or `(7,)` for one image.
            seed: The seed of the latents, which are independent for each pose. None sets them to 0.
            stages: Whether to return the image after each of the L steps, on an axis before S.
        """
        return decode_poses(self, "stages" if stages else "image", code, viewpoints, seed)

    def uncertainty(
        self, code: Any, viewpoints: Any, samples: int = 16, seed: int = 0
    ) -> np.ndarray:
        """Returns each value's standard deviation over `samples` prior samples, in 8-bit levels."""
        if samples < 2:
            raise ConfigError(f"`samples` must be at least 2. Received: samples={samples}.")
        mean = sum_of_squares = np.zeros(())
        for index in range(samples):
            x = decode_poses(self, "mean", code, viewpoints, seed * samples + index)
            mean = mean + x.astype(float) / samples
            sum_of_squares = sum_of_squares + x.astype(float) ** 2
        return 256 * np.sqrt(np.maximum(sum_of_squares - samples * mean**2, 0) / (samples - 1))

    def reconstruct(self, code: Any, images: Any, viewpoints: Any, seed: int = 0) -> np.ndarray:
        """Reconstructs `images` of a scene as uint8, with latents sampled from the posterior."""
        return decode_poses(self, "image", code, viewpoints, seed, images)

    def surprise(self, code: Any, images: Any, viewpoints: Any, seed: int = 0) -> np.ndarray:
        """Returns KL(posterior ‖ prior) of each of `images` in nats: its information gain."""
        return decode_poses(self, "surprise", code, viewpoints, seed, images)

    def pictures(self, count: int, seed: int = 0, examples: Any = None) -> dict[str, np.ndarray]:
        """Returns a preview: context views, a target, its reconstruction and a prior sample."""
        if examples is None:
            return {}
        images, viewpoints = (x[: min(count, _MAX_PREVIEW_SCENES)] for x in examples)
        view_count = max(min(self.config.evaluation_views, images.shape[1] - 1), 1)
        r = self.encode(images[:, :view_count], viewpoints[:, :view_count])
        target, viewpoint = images[:, -1], viewpoints[:, -1]
        rows = {f"context {index + 1}": images[:, index] for index in range(view_count)}
        rows["target"] = target
        rows["reconstruction\n(posterior)"] = self.reconstruct(r, target, viewpoint, seed)
        rows["prior sample"] = self.render(r, viewpoint, seed)
        return {"views": make_labeled_grid(rows)}

    def log_names(self) -> Sequence[str]:
        return "mse", "kl", "loss", "nll", "bits_per_dim", "sigma", "learning_rate", "gradient_norm"

    def check_inputs(self, x: Any) -> None:
        for rank, images in zip((2, 1), x if isinstance(x, tuple | list) else [x], strict=False):
            validate_views(images, self.config, rank)

    def check_call_inputs(self, x: Any) -> None:
        if not isinstance(x, tuple | list) or len(x) != 3:
            raise DataError(
                "`x` must be (context images, context viewpoints, query viewpoints). "
                f"Received: type(x)={type(x).__name__}."
            )
        self.check_inputs(x[0])
        self.check_labels(x[1], x[0])

    def check_labels(self, y: Any, x: Any) -> None:
        flat_x, flat_y = keras.tree.flatten(x), keras.tree.flatten(y)
        if y is None or len(flat_x) != len(flat_y):
            raise DataError(
                "`y` must be the viewpoints of `x`, with the same structure. "
                f"Received: type(y)={type(y).__name__}."
            )
        for images, viewpoints in zip(flat_x, flat_y, strict=True):
            validate_viewpoints(ops.convert_to_numpy(viewpoints), tuple(images.shape[:-3]))
            if viewpoints.shape[-1] != 7:
                raise DataError(
                    f"`y` must have 7 values per viewpoint. Received: {viewpoints.shape[-1]}. "
                    "Convert it with kzoo.data.as_viewpoints."
                )

    def suits_xla(self) -> bool:
        return not backend.is_cpu()  # on a CPU, tensorflow compiles the unrolled steps for minutes

    def bytes_per_example(self) -> int:
        config = self.config
        decoder_floats = config.decoder_steps * (40 * config.state_width + 2 * config.canvas_width)
        return 4 * config.grid_size**2 * (decoder_floats + 60 * config.scene_width)

    def examples_that_fit(self, bytes_each: int) -> int:
        # Each micro-batch transforms all kernels again, which can use more memory than it saves.
        return max(super().examples_that_fit(bytes_each), 24 * self.parameter_count() // bytes_each)


def _encode_view(encode: Callable[..., Tensor], episode: Episode, index: Tensor) -> Tensor:
    """Returns the term of r for view `index`, which is 0 for scenes with a smaller context."""
    images, viewpoints = (ops.take(x, index, axis=1) for x in (episode.images, episode.viewpoints))
    in_context = (index < episode.view_counts)[:, None, None, None]
    return ops.where(in_context, encode(normalize_pixels(images), viewpoints), 0.0)
