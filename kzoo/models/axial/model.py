"""The Axial Transformer: its training step, likelihood and sampling methods."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.errors import DataError
from kzoo.core.inference import predict_in_batches, select_batch_size
from kzoo.core.limits import validate_sample_count
from kzoo.core.logs import Logs
from kzoo.core.micro_batches import find_largest_divisor
from kzoo.core.model import UPDATE_LOGS, Model, portable
from kzoo.core.noise import Noise
from kzoo.models.axial.config import AxialTransformerConfig
from kzoo.models.axial.network import ChannelEncoder, PlaneDecoder
from kzoo.models.axial.sampler import UNKNOWN, sample_unknown
from kzoo.models.axial.validation import to_numpy, validate_completion, validate_inputs
from kzoo.visualization import make_grid, make_heatmap

_MAX_PREVIEW_COMPLETIONS = 8
_CPU_CACHE_FLOATS = 2**18


@keras.saving.register_keras_serializable("kzoo")
class AxialTransformer(Model):
    """An autoregressive image model with exact likelihoods (Ho et al., 2019).

    The model predicts channel by channel, then row by row, then column by column. Each attention
    layer attends within one row or one column.

    `fit` and `evaluate` take `(batch, height, width, channels)` integers below `num_values`, or a
    pair `(images, condition)`. A condition is `(batch, height, width, D)` or `(batch, D)` floats.
    Labels are ignored, and the loss is in bits per dimension.
    """

    config_class = AxialTransformerConfig
    config: AxialTransformerConfig
    evaluation_logs = ("bits_per_dim",)
    average_skips_start = True
    fuse_step_reductions = True

    def create_layers(self, rng: np.random.Generator) -> None:
        config, dtype = self.config, self.compute_dtype
        self.encoder = None if config.stacked else ChannelEncoder(config, rng, dtype)
        self.decoder = PlaneDecoder(config, rng, dtype)

    @portable
    def train_step(self, x: Any) -> Logs:
        """Minimizes the bits of one random channel of each image, an unbiased estimate of all."""
        images, condition = self._unpack_inputs(x)
        batch = [images, self.noise(images.shape[0]).keys, condition]
        sum_of_squares = sum(ops.sum(ops.square(v.value)) for v in self.trainable_variables)
        weight_rms = ops.sqrt(sum_of_squares / self.parameter_count())
        gradients, logs = self.gradients_in_pieces(self._make_loss, batch)
        return logs | {"weight_rms": weight_rms} | self.descend(gradients)

    def _make_loss(
        self, images: Tensor, keys: Tensor, condition: Tensor | None
    ) -> Callable[[], tuple[Tensor, Logs]]:
        config, noise = self.config, Noise(keys)
        start, dropout_noise = config.given_channels, noise if config.dropout else None
        channel = start + noise.integers("channel", config.image_channels - start)

        def compute_loss() -> tuple[Tensor, Logs]:
            if config.stacked:
                logits = self.compute_logits(images, condition, dropout_noise)
                return ops.mean(_compute_bits(logits, images)[..., start:]), {}
            plane = ops.take_along_axis(images, channel[:, None, None, None], axis=3)[..., 0]
            context = self.compute_context(images, channel, condition, dropout_noise)
            logits = self.decoder.compute_logits(plane, context, dropout_noise)
            return ops.mean(_compute_bits(logits, plane)), {}

        return compute_loss

    @portable
    def test_step(self, x: Any) -> Logs:
        """Computes the exact bits per dimension over all predicted channels."""
        bits = ops.mean(self._compute_bits_map(*self._unpack_inputs(x)))
        return {"loss": bits, "bits_per_dim": bits}

    def call(self, x: Any) -> Tensor:
        """Returns each value's logits, `(batch, height, width, channels, num_values)`."""
        return self.compute_logits(*self._unpack_inputs(x))

    def compute_context(
        self, images: Tensor, channel: Tensor, condition: Tensor | None, noise: Noise | None = None
    ) -> Tensor | None:
        """Returns z for the plane of each image's `channel`, or None if z is 0."""
        if self.encoder is not None:
            return self.encoder.compute_context(images, channel, condition, noise)
        if condition is None or condition.shape[1] == 1:
            return condition
        return ops.tile(condition, (1, self.config.image_channels, 1, 1))

    def compute_logits(
        self, images: Tensor, condition: Tensor | None, noise: Noise | None = None, start: int = 0
    ) -> Tensor:
        """Returns the logits of the channels from `start` on, for unpacked inputs."""
        height, width, channels = self.config.image_shape
        planes, value_count = ops.moveaxis(images, 3, 1), self.config.num_values
        if self.config.stacked:
            planes = ops.reshape(planes, (-1, channels * height, width))
            context = self.compute_context(images, None, condition)
            logits = self.decoder.compute_logits(planes, context, noise)
            logits = ops.reshape(logits, (-1, channels, height, width, value_count))[:, start:]
        else:
            planes = ops.reshape(planes[:, start:], (-1, height, width))
            context = self._encode_channels(images, condition, start)
            logits = self.decoder.compute_logits(planes, context, noise)
            logits = ops.reshape(logits, (-1, channels - start, height, width, value_count))
        return ops.moveaxis(logits, 1, 3)

    def _encode_channels(self, images: Tensor, condition: Tensor | None, start: int) -> Tensor:
        """Returns z for each image's channels from `start` on, with one call of the encoder."""
        batch_size, channels = images.shape[0], self.config.image_channels
        pairs = [(b, c) for b in range(batch_size) for c in range(start, channels)]
        if condition is None:  # channel 0 then has the same context in every image
            pairs = [(b if c else 0, c) for b, c in pairs]
        unique_pairs, inverse = np.unique(pairs, axis=0, return_inverse=True)
        indices, channel = (ops.array(column, "int32") for column in unique_pairs.T.copy())
        condition = None if condition is None else ops.take(condition, indices, axis=0)
        contexts = self.compute_context(ops.take(images, indices, axis=0), channel, condition)
        return ops.take(contexts, ops.array(inverse.ravel(), "int32"), axis=0)

    def _compute_bits_map(self, images: Tensor, condition: Tensor | None) -> Tensor:
        start = self.config.given_channels
        logits = self.compute_logits(images, condition, start=start)
        return _compute_bits(logits, images[..., start:])

    def _unpack_inputs(self, x: Any) -> tuple[Tensor, Tensor | None]:
        images, condition = x if isinstance(x, tuple | list) else (x, None)
        images = ops.reshape(ops.cast(images, "int32"), (-1, *self.config.image_shape))
        if condition is not None:
            condition = ops.cast(condition, "float32")
            condition = condition[:, None, None] if len(condition.shape) == 2 else condition
        return images, condition

    # Likelihoods and sampling use the EMA weights, if the model has them.

    def bits_per_dim(self, images: Any, condition: Any = None) -> np.ndarray:
        """Returns each image's negative log-likelihood in bits per dimension, `(count,)`."""
        return self._predict_bits(images, condition, lambda bits: bits.mean((1, 2, 3), "float64"))

    def bits_map(self, images: Any, condition: Any = None) -> np.ndarray:
        """Returns -log₂ p of each value, in the shape of `images` without `given_channels`."""
        return self._predict_bits(images, condition, lambda bits: bits)

    def _predict_bits(
        self, images: Any, condition: Any, reduce: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        images, condition = validate_inputs(self.config, images, condition)
        predict = self.compiled_method("_compute_bits_map", averaged=True, fuse_reductions=True)

        def predict_batch(batch: np.ndarray) -> np.ndarray:
            inputs = images[batch], None if condition is None else condition[batch]
            return reduce(ops.convert_to_numpy(predict(*self._unpack_inputs(inputs))))

        batch_size = select_batch_size(len(images), self.piece_size(64))
        return predict_in_batches(predict_batch, len(images), batch_size, description="evaluating")

    def sample(self, count: int, seed: int = 0, **options: Any) -> np.ndarray:
        """Generates `(count, height, width, channels)` uint8 images. `complete` lists `options`."""
        validate_sample_count(count, self.config.image_shape)
        images = np.zeros((count, *self.config.image_shape), "uint8")
        return self.complete(images, 0, 0, seed, **options)

    def complete(
        self,
        images: Any,
        rows: int = 0,
        channels: int | None = None,
        seed: int = 0,
        *,
        temperature: float = 1.0,
        condition: Any = None,
        gumbel: Any = None,
        progress: bool = True,
    ) -> np.ndarray:
        """Retains the leading rows and channels of `images`, and samples the remaining values.

        Image `i` of a seed has the same noise for any count and backend. Each value depends only on
        earlier values: red below the retained rows is not conditioned on green within them.

        Args:
            images: `(count, height, width, channels)` integers.
            rows: The number of rows to retain in every channel.
            channels: The number of channels to retain entirely. Defaults to `given_channels`.
            seed: The seed of the sampling noise.
            temperature: The divisor of the logits. 0 selects the most likely value.
            condition: `(count, height, width, D)` or `(count, D)` floats.
            gumbel: `(count, height, width, channels, num_values)` noise that overrides `seed`.
            progress: Whether a long job shows a progress bar.
        """
        config = self.config
        images, condition = validate_inputs(config, images, condition)
        channels = config.given_channels if channels is None else channels
        validate_completion(config, rows, channels, temperature, seed)
        shape, gumbel = (*images.shape, config.num_values), to_numpy(gumbel)
        if gumbel is not None and gumbel.shape != shape:
            raise DataError(f"`gumbel` must have shape {shape}. Received: shape={gumbel.shape}.")
        prompts = images.astype("int32")
        prompts[:, rows:, :, channels:] = UNKNOWN
        temperatures = np.full(len(prompts), temperature)
        return sample_unknown(self, prompts, temperatures, seed, condition, gumbel, progress)

    def pictures(
        self, count: int, seed: int = 0, examples: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Returns previews: samples at each temperature, and completions and bits of `examples`."""
        config, shape = self.config, self.config.image_shape
        temperatures = () if config.given_channels else config.picture_temperatures
        examples = np.empty((0, *shape), "uint8") if examples is None else examples
        examples, sample_count = examples[:_MAX_PREVIEW_COMPLETIONS], len(temperatures) * count
        prompts = np.full((sample_count + len(examples), *shape), UNKNOWN, "int32")
        if not len(prompts):
            return {}
        known_channels, top_half = np.s_[..., : config.given_channels], np.s_[:, : shape[0] // 2]
        known = known_channels if config.given_channels else top_half
        prompts[sample_count:][known] = examples[known]
        prompt_temperatures = np.append(np.repeat(temperatures, count), np.ones(len(examples)))
        images = self._dequantize(sample_unknown(self, prompts, prompt_temperatures, seed))
        previews = {}
        for index, temperature in enumerate(temperatures):
            name = f"samples_{temperature:g}" if index else "samples"
            previews[name] = make_grid(images[index * count : (index + 1) * count])
        if len(examples):
            pairs = np.concatenate([self._dequantize(examples), images[sample_count:]])
            previews["completions"] = make_grid(pairs, len(examples))
            previews["bits"] = make_grid(self.bits_picture(self.bits_map(examples)), len(examples))
        return previews

    def bits_picture(self, bits: np.ndarray) -> np.ndarray:
        """Colorizes a `bits_map` by pixel mean, from black at 0 to pale at log₂ `num_values`."""
        return make_heatmap(bits.mean(-1) / math.log2(self.config.num_values))

    def _dequantize(self, images: np.ndarray) -> np.ndarray:
        return (images.astype(int) * 255 // (self.config.num_values - 1)).astype("uint8")

    def check_inputs(self, x: Any) -> None:
        if isinstance(x, dict) or (isinstance(x, tuple | list) and len(x) != 2):
            raise DataError(
                "`x` must be images or a pair (images, condition). "
                f"Received: a {type(x).__name__} of length {len(x)}."
            )
        validate_inputs(self.config, *(x if isinstance(x, tuple | list) else [x]))

    check_call_inputs = check_inputs

    def log_names(self) -> Sequence[str]:
        return ["loss", *UPDATE_LOGS, "weight_rms"]

    def piece_size(self, batch_size: int) -> int:
        size = super().piece_size(batch_size)
        if self.micro_batch_size or not backend.is_cpu() or backend.NAME == "torch":
            return size  # on eager torch, more calls would cost more than the cache saves
        floats = math.prod(self.config.plane_shape) * self.config.width
        return find_largest_divisor(size, max(_CPU_CACHE_FLOATS // floats, 1))

    def bytes_per_example(self) -> int:
        config = self.config
        rows, columns = config.plane_shape
        # For backpropagation, a block stores about 12 copies of its features, 3 of its hidden layer
        # and 2 of its attention weights.
        block_floats = (12 + 3 * config.hidden_factor) * config.width
        block_floats += 2 * config.num_heads * max(rows, columns)
        blocks = config.encoder_blocks + config.outer_blocks + config.inner_blocks
        planes = 1 if config.stacked else config.image_channels  # evaluation batches all planes
        floats = max(blocks, planes) * block_floats + 3 * planes * config.num_values
        return 4 * rows * columns * floats


def _compute_bits(logits: Tensor, values: Tensor) -> Tensor:
    """Returns -log₂ p(values), which is infinite for a value outside the range of `logits`."""
    one_hot = values[..., None] == ops.arange(logits.shape[-1], dtype="int32")
    nats = ops.logsumexp(logits, axis=-1) - ops.sum(ops.where(one_hot, logits, 0.0), axis=-1)
    return ops.where((values >= 0) & (values < logits.shape[-1]), nats / math.log(2), math.inf)
