"""Configuration of the recovery-likelihood energy model."""

import itertools
import math
from typing import Annotated, Literal

from pydantic import Field

from kzoo.core.config import (
    Count,
    Fraction,
    NonNegative,
    PictureModelConfig,
    Positive,
    PositiveBlockCount,
    PositiveCount,
)
from kzoo.core.errors import ConfigError

NORM_GROUPS = 32


class RecoveryEBMConfig(PictureModelConfig):
    """Configuration of `RecoveryEBM`. Sizes are required; options default to the paper's."""

    width: Annotated[int, Field(ge=4)]
    """Channels of the first convolution."""
    width_multipliers: Annotated[tuple[PositiveCount, ...], Field(min_length=1, max_length=16)]
    """The multiple of `width` in each stage. Each stage after the first halves the resolution."""
    blocks_per_stage: PositiveBlockCount
    """Residual blocks in each stage. Compute cost is proportional to this count."""
    num_noise_levels: Annotated[int, Field(ge=2, le=501)]
    """T, the number of noise levels. Above 501, adjacent levels would coincide."""
    langevin_steps: Count
    """K, the length of the Langevin chain at each level."""
    langevin_step_scale: Positive
    """b², which scales the squared step size at every level."""
    langevin_noise_scale: NonNegative = 1.0
    """The factor on the noise that each Langevin step adds."""
    sampling_steps: Count | None = None
    """The chain length for sampling; None for K. A longer chain helps if K is very small."""
    activation: Literal["leaky_relu", "swish"] = "leaky_relu"
    """The activation inside the blocks. Leaky ReLU has a negative slope of 0.2."""
    final_activation: Literal["relu", "leaky_relu", "swish"] = "relu"
    """The activation before the sum over pixels."""
    normalization: Literal["none", "group", "instance", "batch"] = "none"
    """The normalization before each activation. Batch norm always uses batch statistics."""
    dropout: Fraction = 0.0
    """The dropout rate of each block's hidden activations in training."""
    attention: bool = False
    """Whether self-attention follows each block whose larger spatial dimension is 16."""
    downsampling: Literal["average", "convolution"] = "average"
    """The operation that halves the resolution between stages."""
    shortcut: Literal["convolution", "dense"] = "convolution"
    """The layer that projects a block's input when the width changes."""
    residual_scale: bool = True
    """Whether a learned gain for each channel multiplies each block's residual."""
    spectral_norm: bool = True
    """Whether kernels are divided by their largest singular value."""
    power_iterations: PositiveCount | None = None
    """Spectral-norm iterations per step; None for the reference implementation's K + 3."""
    random_flip: bool = True
    """Whether half of the training images are flipped horizontally."""
    pixel_noise: NonNegative = 0.0
    """The standard deviation of noise added to images in [-1, 1]. It stabilizes short chains."""
    loss_limit: Positive = 1e6
    """Training stops when the magnitude of the loss exceeds `loss_limit`."""
    negative_loss_patience: Count | None = 2000
    """Consecutive steps with a negative loss allowed before training stops; None for no limit."""

    def check(self) -> None:
        if self.normalization == "group" and self.width % NORM_GROUPS:
            raise ConfigError(
                f"`width` must be a multiple of {NORM_GROUPS} for group normalization. "
                f"Received: width={self.width}."
            )
        if self.attention and all(max(size) != 16 for size in self.stage_sizes):
            raise ConfigError(
                "`attention` requires a stage of resolution 16, but no stage is 16 pixels wide. "
                f"Received: stage_sizes={self.stage_sizes}."
            )

    def get_resume_mutable_fields(self) -> tuple[str, ...]:
        return "sampling_steps", "loss_limit", "negative_loss_patience"

    @property
    def stage_sizes(self) -> list[tuple[int, int]]:
        """The height and width at each stage. Halving an odd size rounds up."""
        height, width, _ = self.image_shape
        strides = [2**index for index in range(len(self.width_multipliers))]
        return [(math.ceil(height / stride), math.ceil(width / stride)) for stride in strides]

    def estimate_parameter_count(self) -> int:
        widths = [self.width * multiplier for multiplier in self.width_multipliers]
        blocks = sum(18 * width**2 + 4 * self.width * width for width in widths)
        transitions = sum(9 * a * b for a, b in itertools.pairwise([self.image_channels, *widths]))
        return self.blocks_per_stage * blocks + transitions // 2 + 20 * self.width**2
