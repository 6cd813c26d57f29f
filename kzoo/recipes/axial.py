"""Recipes for the Axial Transformer (Ho et al., 2019)."""

from kzoo.data import Data
from kzoo.models import AxialTransformerConfig
from kzoo.training.config import Monitor, Optimizer, Train
from kzoo.training.recipe import Recipe, name_recipe


@name_recipe
def digits_axial() -> Recipe:
    """Axial Transformer of 8x8 handwritten digits. Offline, and a minute or two on 2 cores."""
    overrides = {
        "smaller": None,
        "data.source": "digits",
        "model.image_size": 8,
        "model.width": 48,
        "model.outer_blocks": 2,
        "model.dropout": 0.1,
        "optimizer.learning_rate": 5e-3,
        "train.steps": 1_500,
        "train.batch_size": 32,
        "monitor.every_steps": 500,
    }
    return fashion_axial().override(overrides)


@name_recipe
def fashion_axial() -> Recipe:
    """A narrow Axial Transformer of Fashion-MNIST. Under half an hour on 2 cores."""
    return Recipe(
        name="fashion_axial",
        smaller="digits_axial",
        model=AxialTransformerConfig(
            image_size=28,
            image_channels=1,
            width=64,
            num_heads=2,
            hidden_factor=2,
            channel_mode="stacked",
            encoder_blocks=0,
            outer_blocks=4,
            inner_blocks=2,
            embedding_init_scale=1.0,
            picture_temperatures=(1.0, 0.9),
        ),
        data=Data(source="fashion_mnist"),
        optimizer=Optimizer(
            learning_rate=4e-3,
            beta_2=0.99,
            epsilon=1e-8,
            warmup_steps=100,
            decay="cosine",
            clip_norm=1.0,
            ema_decay=0.99,
        ),
        train=Train(steps=5_000, batch_size=8, checkpoint_every_steps=500),
        monitor=Monitor(every_steps=1_000),
    )


@name_recipe
def imagenet32_axial() -> Recipe:
    """The paper's Axial Transformer of ImageNet at 32x32."""
    return Recipe(
        name="imagenet32_axial",
        smaller="fashion_axial",
        model=AxialTransformerConfig(
            image_size=32,
            width=1536,
            num_heads=16,
            encoder_blocks=8,
            outer_blocks=8,
            inner_blocks=8,
            dropout=0.04,
        ),
        data=Data(source="tfds:imagenet_resized/32x32"),
        optimizer=Optimizer(
            learning_rate=1e-4, epsilon=1e-8, warmup_steps=5_000, clip_norm=1.0, ema_decay=0.99995
        ),
        train=Train(steps=200_000, batch_size=64, checkpoint_every_steps=5_000),
        monitor=Monitor(every_steps=5_000, samples=16),
    )


@name_recipe
def imagenet64_axial() -> Recipe:
    """The paper's Axial Transformer of ImageNet at 64x64."""
    overrides = {
        "data.source": "tfds:imagenet_resized/64x64",
        "model.image_size": 64,
        "model.width": 2048,
        "model.dropout": 0.0,
        "optimizer.learning_rate": 2e-4,
        "monitor.samples": 2,
    }
    return imagenet32_axial().override(overrides)
