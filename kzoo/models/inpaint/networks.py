"""The coarse, super-resolution and refinement networks, and the discriminator.

They take and return float32 images from 0 to 1, and masks that are 1 in the masked region. With
`training=False`, they use the moving statistics and cannot be differentiated.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.state import add_replicated_weight, add_weight, read_value
from kzoo.layers.convolution import prepare_convolution
from kzoo.layers.kernel import Kernel, sample_unit_variance
from kzoo.models.inpaint.attention import apply_attention
from kzoo.models.inpaint.config import ZoomToInpaintConfig
from kzoo.models.inpaint.region import Region
from kzoo.ops.cpu.unfused import add, cast, gated_elu, leaky_relu, relu
from kzoo.ops.image import depth_to_space, downsample_nearest, max_pool, resize
from kzoo.ops.normalization import batch_norm

_EPSILON = 1e-3


class Gated(Kernel):
    """A gated convolution, then batch norm. The second half of its outputs gates the first."""

    def __init__(self, name: str, channels: tuple[int, int], momentum: float, **options: Any):
        super().__init__(name, (3, *channels), distribution="uniform", **options)
        self.built, self.momentum = False, momentum
        ones = np.ones(channels[1] // 2, "float32")
        self.gamma, self.beta = add_weight(self, "gamma", ones), add_weight(self, "beta", 0 * ones)
        self.moving_mean = add_replicated_weight(self, "moving_mean", 0 * ones)
        self.moving_variance = add_replicated_weight(self, "moving_variance", ones)
        self.built = True

    def apply(self, x: Tensor, training: bool, **options: Any) -> Tensor:
        y = gated_elu(self.convolve(x, training, **options), training)
        gamma, beta = ops.convert_to_tensor(self.gamma), ops.convert_to_tensor(self.beta)
        if training:
            y, mean, variance = batch_norm(y, gamma, beta, _EPSILON, shared=True)
            for variable, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
                variable.assign(self.momentum * variable + (1 - self.momentum) * value)
        else:
            scale = gamma * ops.rsqrt(self.moving_variance + _EPSILON)
            y = y * scale + (beta - self.moving_mean * scale)
        return cast(y, self.activation_dtype)


class Inpainter(keras.Layer):
    """The encoder and decoder of the coarse network or, with attention, the refinement network."""

    def __init__(
        self, name: str, config: ZoomToInpaintConfig, rng: np.random.Generator, dtype: str
    ) -> None:
        super().__init__(name=name)
        self.config, self.activation_dtype, w = config, dtype, config.width
        make_unit = functools.partial(Gated, momentum=config.norm_momentum, rng=rng, dtype=dtype)

        def make_block(prefix: str, input_channels: int, filters: int, count: int) -> list[Gated]:
            widths = [input_channels] + [filters // 2] * (count - 1)
            return [make_unit(f"{prefix}_{i}", (width, filters)) for i, width in enumerate(widths)]

        self.enc1 = make_block("enc1", 4, w, config.depth)
        self.enc2 = make_block("enc2", w // 2, 2 * w, config.depth)
        self.mid = make_block("mid", w, 4 * w, config.depth)
        branch = {"att_in": 2 * w, "att_out": 2 * w, "merge": 4 * w} if name == "refine" else {}
        self.branch = [make_unit(name, (channels, 4 * w)) for name, channels in branch.items()]
        self.dec2 = make_block("dec2", 2 * w, 2 * w, config.depth + 1)
        self.dec1 = make_block("dec1", w, w, config.depth + 1)
        self.out = _make_output_layer(config, w // 2, rng=rng, dtype=dtype, distribution="uniform")
        self.built = True

    def apply(self, image: Tensor, mask: Tensor, training: bool, crop: bool = False) -> Tensor:
        """Inpaints `image`. With `crop`, only the output in the `Region` of `mask` is valid."""
        x = ops.cast(ops.concatenate([image, mask], axis=3), self.activation_dtype)
        x = max_pool(_apply_block(self.enc1, x, training))
        x = max_pool(_apply_block(self.enc2, x, training))
        x = _apply_block(self.mid, x, training, dilate=True)
        if self.branch:
            attention_in, attention_out, merge = self.branch
            feature_mask = ops.cast(downsample_nearest(mask, 4), self.activation_dtype)
            y = apply_attention(attention_in.apply(x, training), feature_mask, self.config)
            y = attention_out.apply(y, training)
            x = merge.apply(ops.concatenate([x, y], axis=3), training)
        region = Region(mask) if crop else None
        x = _apply_block(self.dec2, region.crop(x) if region else x, training, upsample=True)
        x = _apply_block(self.dec1, x, training, upsample=True)
        output = ops.cast(self.out.convolve(x, training), "float32")
        output = region.pad(output) if region else output
        return add(output, image) if self.branch else add(output * mask, image * (1 - mask))


def _apply_block(
    units: Sequence[Gated], x: Tensor, training: bool, dilate: bool = False, upsample: bool = False
) -> Tensor:
    """Applies `units` in sequence, with a residual connection from the first unit's output."""
    dilations = [2 ** (i + 1) if dilate else 1 for i in range(len(units))]
    x = shortcut = units[0].apply(x, training, dilation=dilations[0], upsample=upsample)
    for unit, dilation in zip(units[1:], dilations[1:], strict=True):
        x = unit.apply(x, training, dilation=dilation)
    return add(shortcut, x) if len(units) > 1 else x


class SuperResolver(keras.Layer):
    """Predicts a residual that is added to the bicubic upsampling of its input."""

    def __init__(self, config: ZoomToInpaintConfig, rng: np.random.Generator, dtype: str) -> None:
        super().__init__(name="sr")
        self.scale, self.activation_dtype, w = config.sr_scale, dtype, config.width
        make_kernel = functools.partial(Kernel, rng=rng, dtype=dtype, distribution="truncated")
        self.head = make_kernel("head", (3, 3, w))
        body_indices = itertools.product(range(config.sr_blocks), range(2))
        self.body = [make_kernel(f"res{block}_{i}", (3, w, w)) for block, i in body_indices]
        self.up = make_kernel("up", (3, w, w * self.scale**2))
        self.out = _make_output_layer(config, w, rng=rng, dtype=dtype, distribution="truncated")
        self.built = True

    def apply(self, image: Tensor, training: bool) -> Tensor:
        def convolve_relu(kernel: Kernel, x: Tensor) -> Tensor:
            return relu(kernel.convolve(x, training))

        x = convolve_relu(self.head, ops.cast(image, self.activation_dtype))
        for first, second in zip(self.body[::2], self.body[1::2], strict=True):
            x = add(x, convolve_relu(second, convolve_relu(first, x)))
        x = depth_to_space(convolve_relu(self.up, x), self.scale)
        residual = ops.cast(self.out.convolve(x, training), "float32")
        return add(residual, self.upsample_bicubic(image))

    def upsample_bicubic(self, image: Tensor) -> Tensor:
        return resize(image, (self.scale * image.shape[1], self.scale * image.shape[2]))

    def downsample(self, image: Tensor) -> Tensor:
        return resize(image, (image.shape[1] // self.scale, image.shape[2] // self.scale))


def _make_output_layer(config: ZoomToInpaintConfig, channels: int, **options: Any) -> Kernel:
    variance = config.output_init_scale**2 * 2 / (9 * (channels + 3))
    return Kernel("out", (3, channels, 3), variance=variance, **options)


class Projected(Kernel):
    """A kernel whose largest singular value is normalized to 1 in place (Miyato et al., 2018)."""

    def __init__(self, name: str, channels: tuple[int, int], rng: np.random.Generator, dtype: str):
        super().__init__(name, (5, *channels), rng, dtype, distribution="uniform")
        self.built = False
        u = 0.02 * sample_unit_variance(rng, (1, channels[1]), "truncated")
        self.u = add_replicated_weight(self, "u", u)
        self.built = True

    def project(self) -> Tensor:
        """Takes one step of power iteration, divides the kernel, and returns the divisor."""
        kernel = read_value(self.kernel)
        matrix = ops.reshape(kernel, (-1, kernel.shape[3]))
        v = ops.matmul(matrix, ops.transpose(read_value(self.u)))
        u = ops.matmul(ops.transpose(ops.normalize(v, axis=0, epsilon=1e-12)), matrix)
        sigma = ops.maximum(ops.sqrt(ops.sum(u * u)), 1e-12)  # v·W·uᵀ, once u is a unit vector
        self.u.assign(u / sigma)
        self.kernel.assign(kernel / sigma)
        return sigma


class Discriminator(keras.Layer):
    """Classifies overlapping patches of an image as real or fake, conditioned on its mask."""

    def __init__(self, config: ZoomToInpaintConfig, rng: np.random.Generator, dtype: str) -> None:
        super().__init__(name="disc")
        widths = itertools.pairwise([4, *(config.width * factor for factor in (1, 2, 4, 4, 4))])
        self.convs = [Projected(f"conv{i}", pair, rng, dtype) for i, pair in enumerate(widths)]
        self.built = True

    def project_twice(self) -> list[Tensor]:
        """Projects once for the real images and once for the fake. Returns the second divisors."""
        divisors = []
        for conv in self.convs:
            conv.project()
            divisors.append(conv.project())
        return divisors

    def apply(self, image: Tensor, mask: Tensor, divisors: Sequence[Tensor] = ()) -> Tensor:
        """Returns `(batch, patches)` logits. `divisors` undoes each kernel's last projection."""
        dtype = self.convs[0].activation_dtype
        x = ops.cast(ops.concatenate([image, mask], axis=3), dtype)
        for index, conv in enumerate(self.convs):
            kernel = ops.convert_to_tensor(conv.kernel)
            if divisors:  # the gradient passes straight through the rescaling
                kernel = kernel + ops.stop_gradient(kernel * (divisors[index] - 1))
            convolve = prepare_convolution(ops.cast(kernel, dtype), x.shape[:3], stride=2)
            x = leaky_relu(conv.add_bias(convolve(x)), 0.2)
        return ops.cast(ops.reshape(x, (x.shape[0], -1)), "float32")
