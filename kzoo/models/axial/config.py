"""Configuration of the Axial Transformer."""

import dataclasses
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from kzoo.core.config import (
    BlockCount,
    Count,
    Fraction,
    NonNegative,
    PictureModelConfig,
    PositiveCount,
)
from kzoo.core.errors import ConfigError


class AxialTransformerConfig(PictureModelConfig):
    """Configuration of `AxialTransformer`. Sizes are required; options default to the paper's."""

    num_values: Annotated[int, Field(ge=2, le=256)] = 256
    """K, the number of pixel values. Pixels are integers from 0 to `num_values - 1`."""
    width: PositiveCount
    """D, the number of features at each position. It must be a multiple of `num_heads`."""
    num_heads: PositiveCount
    """Attention heads in each block."""
    hidden_factor: PositiveCount = 1
    """The ratio of each block's MLP width to `width`."""
    channel_mode: Literal["encoder", "stacked"] = "encoder"
    """Whether an encoder conditions each channel on earlier ones, or channels stack vertically."""
    encoder_blocks: BlockCount
    """Channel encoder blocks, alternating row and column attention. Even, and 0 if stacked."""
    outer_blocks: BlockCount
    """Decoder blocks over the rows above, alternating row and column attention. Even."""
    inner_blocks: BlockCount
    """Decoder blocks over the values to the left, with causal row attention."""
    given_channels: Count = 0
    """Leading conditioning channels, such as a video's first frames, that are not predicted."""
    dropout: Fraction = 0.0
    """The dropout rate of each block's attention and MLP outputs in training."""
    embedding_init_scale: NonNegative = 5.0
    """The expected initial L2 norm of each value and position embedding."""
    residual_init_scale: NonNegative = 1e-10
    """The initial variance scale of each block's attention and MLP output kernels."""
    logits_init_scale: NonNegative = 1e-10
    """The initial variance scale of the kernel that produces the logits."""
    picture_temperatures: Annotated[tuple[NonNegative, ...], Field(min_length=1)] = (1.0, 0.99)
    """The temperatures at which a run and its evaluation generate a grid of samples."""

    def check(self) -> None:
        if self.width % self.num_heads:
            raise ConfigError(
                "`width` must be a multiple of `num_heads`. "
                f"Received: width={self.width}, num_heads={self.num_heads}."
            )
        for name in ("encoder_blocks", "outer_blocks"):
            if (count := getattr(self, name)) % 2:
                raise ConfigError(f"`{name}` must be even. Received: {name}={count}.")
        if self.stacked and self.encoder_blocks:
            raise ConfigError(
                "`encoder_blocks` must be 0 if `channel_mode` is 'stacked'. "
                f"Received: encoder_blocks={self.encoder_blocks}."
            )
        if self.given_channels >= self.image_channels:
            raise ConfigError(
                "`given_channels` must be less than `image_channels`. Received: "
                f"given_channels={self.given_channels}, image_channels={self.image_channels}."
            )

    def get_resume_mutable_fields(self) -> tuple[str, ...]:
        return ("picture_temperatures",)

    @property
    def stacked(self) -> bool:
        return self.channel_mode == "stacked"

    @property
    def plane_shape(self) -> tuple[int, int]:
        """The `(rows, columns)` of the single-channel plane that the decoder models."""
        height, width, channels = self.image_shape
        return height * channels if self.stacked else height, width

    def estimate_parameter_count(self) -> int:
        blocks = self.encoder_blocks + self.outer_blocks + self.inner_blocks
        table_rows = 2 * (self.num_values + sum(self.plane_shape) + 9 * self.image_channels)
        return blocks * (4 + 2 * self.hidden_factor) * self.width**2 + table_rows * self.width

    def prepare_data(self, dataset: Any, seed: int) -> Any:
        """Quantizes 8-bit images to `num_values` levels, unless they are already quantized."""
        if self.num_values == 256 or not self.is_8_bit(dataset.train.read_evenly_spaced(1024)):
            return dataset

        def quantize_split(split: Any) -> Any:
            return dataclasses.replace(split, fetch=lambda ids: self.quantize(split.fetch(ids)))

        held_out = dataset.held_out and quantize_split(dataset.held_out)
        return dataclasses.replace(dataset, train=quantize_split(dataset.train), held_out=held_out)

    def is_8_bit(self, images: np.ndarray) -> bool:
        """Returns whether uint8 `images` span 0 to 255, as opposed to the model's levels."""
        return bool(images.max() >= max(self.num_values, 128))

    def quantize(self, images: np.ndarray) -> np.ndarray:
        """Maps 0..255 to the nearest of the levels 0..`num_values - 1`."""
        return np.rint(images * np.float32((self.num_values - 1) / 255)).astype("uint8")
