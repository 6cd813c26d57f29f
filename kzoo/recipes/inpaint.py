"""Recipes for Zoom-to-Inpaint (Kim et al., 2022)."""

from typing import Any

from kzoo.data import Data
from kzoo.models import ZoomToInpaintConfig
from kzoo.training.config import Monitor, Optimizer, Train
from kzoo.training.recipe import Recipe, name_recipe


@name_recipe
def photo_inpaint() -> Recipe:
    """A tiny inpainter of two bundled images, with no VGG loss. Offline, and under 5 minutes."""
    overrides = {
        "smaller": None,
        "model.width": 16,
        "model.depth": 2,
        "model.sr_blocks": 1,
        "model.patch_size": 32,
        "model.sr_patch_size": 24,
        "model.stroke_scale": 0.4,
        "model.vgg": "none",
        "model.evaluation_size": 128,
        "data.source": "photos",
        "train.steps": 1_500,
        "monitor.every_steps": 250,
    }
    return div2k_inpaint_small().override(overrides)


@name_recipe
def div2k_inpaint_small() -> Recipe:
    """A small inpainter for small masks, with the VGG16 loss. Under an hour on 2 cores."""
    return Recipe(
        name="div2k_inpaint_small",
        smaller="photo_inpaint",
        model=ZoomToInpaintConfig(
            width=32,
            patch_size=48,
            sr_patch_size=32,
            sr_blocks=2,
            norm_momentum=0.95,
            output_init_scale=0,
            stages=("coarse", "refine", "sr", "joint"),  # large masks would cover such patches
            stage_shares=(4_400, 50, 1_500, 430, 1),
            stage_rates=(1, 0.25, 1, 0.25, 0.01),
            stroke_scale=0.75,
            gan_weight=0.005,
            vgg="vgg16",
            vgg_layer="block2_conv1",
            vgg_size=None,
        ),
        data=Data(source="tfds:div2k"),
        optimizer=Optimizer(learning_rate=2e-3, beta_2=0.99, warmup_share=0.03, decay="cosine"),
        train=Train(
            steps=6_380, batch_size=8, checkpoint_every_steps=500, best_checkpoint_by="val_l1"
        ),
        monitor=Monitor(every_steps=500, samples=8),
    )


@name_recipe
def div2k_inpaint() -> Recipe:
    """The paper's five stages in sequence, on Places365 and DIV2K."""
    return Recipe(
        name="div2k_inpaint",
        smaller="div2k_inpaint_small",
        model=ZoomToInpaintConfig(
            width=64, patch_size=256, sr_patch_size=64, pretraining_source="paper"
        ),
        data=Data(source="tfds:div2k"),
        optimizer=Optimizer(learning_rate=1e-3, decay="step", drops=(0.8, 0.9)),
        train=Train(
            steps=2_040_600, batch_size=16, checkpoint_every_steps=800, best_checkpoint_by="val_l1"
        ),
        monitor=Monitor(every_steps=800, samples=8),
    )


def _make_stage_recipe(stage: str, steps: int, overrides: dict[str, Any]) -> Recipe:
    common = {"model.stages": [stage], "model.pretraining_source": None, "train.steps": steps}
    return div2k_inpaint().override(common | overrides)


@name_recipe
def places_inpaint_coarse() -> Recipe:
    """The paper's stage 1: the coarse network."""
    return _make_stage_recipe("coarse", 180_300, {"data.source": "tfds:places365_small"})


@name_recipe
def places_inpaint_refine() -> Recipe:
    """The paper's stage 2: the refinement network."""
    return _make_stage_recipe("refine", 180_300, {"data.source": "tfds:places365_small"})


@name_recipe
def div2k_inpaint_sr() -> Recipe:
    """The paper's stage 3: the super-resolution network."""
    return _make_stage_recipe("sr", 400_000, {})


@name_recipe
def div2k_inpaint_joint() -> Recipe:
    """The paper's stage 4: joint training on small masks, from the runs of stages 1 to 3."""
    runs = ["runs/places_inpaint_coarse", "runs/places_inpaint_refine", "runs/div2k_inpaint_sr"]
    return _make_stage_recipe("joint", 80_000, {"model.start_from": runs})


@name_recipe
def div2k_inpaint_large() -> Recipe:
    """The paper's stage 5: large masks, from the run of stage 4."""
    runs = ["runs/div2k_inpaint_joint"]
    return _make_stage_recipe("large", 1_200_000, {"model.start_from": runs})
