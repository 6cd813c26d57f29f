"""The Zoom-to-Inpaint config, and the overrides of each training stage."""

import dataclasses
import typing
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from kzoo.core.config import (
    Fraction,
    ModelConfig,
    NonNegative,
    Positive,
    PositiveBlockCount,
    PositiveCount,
    StageChanges,
)
from kzoo.core.errors import ConfigError
from kzoo.core.paths import expand_path

Stage = Literal["coarse", "refine", "sr", "joint", "large"]
STAGES: tuple[Stage, ...] = typing.get_args(Stage)
JOINT_STAGES = ("joint", "large")

_PerStageValues = Annotated[tuple[Positive, ...], Field(min_length=5, max_length=5)]
_VGGLayer = Literal["block1_conv1", "block2_conv1", "block3_conv1", "block4_conv1"]
_DEFAULT_VGG_WEIGHTS = {"vgg19": (0.01, 1e-5), "vgg16": (0.01, 0.01)}


class ZoomToInpaintConfig(ModelConfig):
    """Settings of `ZoomToInpaint`. Sizes have no defaults."""

    takes_photos = True

    width: Annotated[int, Field(ge=2, multiple_of=2)]
    """The number of filters in each network's first layer: w in the paper."""
    patch_size: PositiveCount
    """The height and width of the masked training images. A multiple of 4·`attention_rate`."""
    sr_patch_size: PositiveCount
    """The height and width of the low-resolution inputs in the stage `sr`."""
    depth: Annotated[int, Field(ge=1, le=12)] = 3
    """The number of gated convolutions at each resolution of an encoder. A decoder has one more."""
    sr_blocks: PositiveBlockCount = 4
    """The number of residual blocks in the super-resolution network."""
    sr_scale: Annotated[int, Field(ge=2, le=8)] = 2
    """The upsampling factor of the super-resolution network: s in the paper."""
    attention_rate: PositiveCount = 2
    """The height and width of the feature blocks that attention copies."""
    propagation_size: Annotated[int, Field(ge=0, le=15)] = 3
    """The number of neighboring attention scores summed along each axis. 0 disables propagation."""
    softmax_scale: Positive = 10
    """The factor on the attention scores before the softmax."""
    attention_mode: Literal["stable", "original"] = "stable"
    """The softmax variant. `original` underflows early in training, and then outputs zeros."""
    norm_momentum: Fraction = 0.99
    """The momentum of batch norm's moving statistics."""
    output_init_scale: NonNegative = 1.0
    """The factor on the initial values of each network's output kernel. 0 improves short runs."""

    stages: tuple[Stage, ...] = STAGES
    """The stages to train. `coarse`, `refine` and `joint` use small masks, `large` large masks."""
    stage_shares: _PerStageValues = (180_300, 180_300, 400_000, 80_000, 1_200_000)
    """The relative lengths of the five stages. `train.steps` is divided among `stages` by them."""
    stage_rates: _PerStageValues = (1, 1, 1, 1, 0.01)
    """The learning rates of the five stages, as multiples of `optimizer.learning_rate`."""
    discriminator_rate_share: NonNegative = 1.0
    """The ratio of the discriminator's learning rate to that of the other networks."""
    pretraining_source: str | None = None
    """The data source of the stages `coarse` and `refine`. None uses `data.source`. `paper` uses
    Places365 if `data.source` is DIV2K."""
    start_from: tuple[str, ...] = ()
    """Runs or `.keras` files to initialize the networks from. Later ones take precedence."""
    stroke_scale: Positive | None = None
    """The factor on the stroke thickness of random masks. None uses `patch_size` / 256."""

    l1_weight: NonNegative = 1.0
    """The weight of the L1 losses and of the gradient loss: λ_l1."""
    vgg_weight: NonNegative | None = None
    """The VGG loss weight for the coarse network and the stage `refine`: λ_vgg. None uses 0.01."""
    joint_vgg_weight: NonNegative | None = None
    """The VGG loss weight for the refined image in joint stages: λ_vgg_ref. None uses 1e-5 with
    `vgg19`, and 0.01 with `vgg16`."""
    sr_vgg_weight: NonNegative = 0.0
    """The VGG loss weight in the stage `sr`."""
    gan_weight: NonNegative = 0.5
    """The weight of the adversarial loss: λ_gan. 0 disables the discriminator."""
    vgg: Literal["vgg19", "vgg16", "none"] = "vgg19"
    """The perceptual loss's network. `none` disables that loss."""
    vgg_file: str | None = None
    """The path of a local copy of the VGG weights. None downloads them."""
    vgg_layer: _VGGLayer = "block4_conv1"
    """The VGG layer whose features are compared."""
    vgg_size: Annotated[int, Field(ge=8)] | None = 224
    """The height and width that images are resized to for the VGG. None disables resizing."""

    window_size: Annotated[int, Field(ge=64, le=1024, multiple_of=64)] | None = None
    """The maximum height and width of a window in `inpaint`. None uses about 1.5·`patch_size`: the
    networks do not generalize to much larger inputs. Memory grows with the size's fourth power."""
    evaluation_masks: str = "small"
    """`small` or `large` for random masks on center crops, or a mask directory for full images."""
    evaluation_size: Annotated[int, Field(ge=16)] = 256
    """The height and width of the center crops that random evaluation masks are applied to."""

    def check(self) -> None:
        if self.patch_size % self.multiple:
            raise ConfigError(
                f"`patch_size` must be a multiple of {self.multiple}. "
                f"Received: patch_size={self.patch_size}."
            )
        if not self.stages or self.stages != tuple(s for s in STAGES if s in self.stages):
            raise ConfigError(
                f"`stages` must be a non-empty subset of {STAGES}, in that order. "
                f"Received: stages={self.stages}."
            )

    @property
    def multiple(self) -> int:
        """The size multiple: the networks require heights and widths that are divisible by it."""
        return 4 * self.attention_rate

    @property
    def resolved_window_size(self) -> int:
        return self.window_size or 64 * max(round(1.5 * self.patch_size / 64), 1)

    @property
    def main_stage(self) -> Stage:
        """The stage that a model trains unless `compile` names another."""
        return "joint" if "joint" in self.stages else self.stages[-1]

    def get_size_multiple(self, stage: Stage) -> int:
        if stage == "sr":
            return self.sr_scale
        return self.multiple * self.sr_scale if stage in JOINT_STAGES else self.multiple

    def get_crop_size(self, stage: Stage) -> int:
        patch_size = self.sr_patch_size if stage == "sr" else self.patch_size
        return patch_size if stage in ("coarse", "refine") else patch_size * self.sr_scale

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.get_crop_size(self.main_stage), self.get_crop_size(self.main_stage), 3

    def vgg_weights(self, stage: Stage) -> tuple[float, float]:
        """Returns the VGG loss weights of `stage` for its first and for its refined output."""
        if self.vgg == "none":
            return 0, 0
        if stage == "sr":
            return self.sr_vgg_weight, 0.0
        default_first, default_refined = _DEFAULT_VGG_WEIGHTS[self.vgg]
        first = default_first if self.vgg_weight is None else self.vgg_weight
        refined = default_refined if self.joint_vgg_weight is None else self.joint_vgg_weight
        return first, refined if stage in JOINT_STAGES else 0.0

    def stage_changes(self, source: Any, rate: float) -> StageChanges:
        pretraining_source = self.pretraining_source
        if pretraining_source == "paper":
            is_div2k = str(source).startswith("tfds:div2k")
            pretraining_source = "tfds:places365_small" if is_div2k else None
        plan = {}
        for stage, length, factor in zip(STAGES, self.stage_shares, self.stage_rates, strict=True):
            overrides = {"model.stages": (stage,), "optimizer.learning_rate": rate * factor}
            if pretraining_source and stage in ("coarse", "refine"):
                overrides["data.source"] = pretraining_source
            plan[stage] = length, overrides
        return {stage: plan[stage] for stage in self.stages}

    def list_initial_runs(self) -> tuple[str, ...]:
        return self.start_from

    def resolved(self) -> Self:
        from kzoo.data import Data

        def resolve_path(path: str) -> str:
            return str(expand_path(path).resolve())

        overrides: dict[str, Any] = {"start_from": tuple(map(resolve_path, self.start_from))}
        overrides["vgg_file"] = self.vgg_file and resolve_path(self.vgg_file)
        if self.evaluation_masks not in ("small", "large"):
            overrides["evaluation_masks"] = resolve_path(self.evaluation_masks)
        if (source := self.pretraining_source) and source != "paper":
            overrides["pretraining_source"] = str(Data(source=source).path or source)
        return self.override(overrides)

    def get_resume_mutable_fields(self) -> tuple[str, ...]:
        return "vgg_file", "window_size", "evaluation_masks", "evaluation_size"

    def estimate_parameter_count(self) -> int:
        inpainters = 9 * (26 * self.depth + 37)
        super_resolver, discriminator = 9 * (2 * self.sr_blocks + self.sr_scale**2), 1050
        return (inpainters + super_resolver + discriminator) * self.width**2

    def prepare_data(self, dataset: Any, seed: int) -> Any:
        """Sets the crop size, and removes the mask files that are next to their images."""
        from kzoo.models.inpaint.files import exclude_named_masks

        names = dataset.train.names
        image_names = set(exclude_named_masks(names))
        is_image = np.array([name in image_names for name in names], bool)

        def prepare_split(split: Any) -> Any:
            split = split.subset(np.flatnonzero(is_image[split.ids])) if names else split
            return dataclasses.replace(split, crop_size=self.image_shape[0])

        held_out = dataset.held_out and prepare_split(dataset.held_out)
        return dataclasses.replace(dataset, train=prepare_split(dataset.train), held_out=held_out)
