"""Recipes for the Generative Query Network (Eslami et al., 2018)."""

from kzoo.data import Data
from kzoo.models import GQNConfig
from kzoo.training.config import Monitor, Optimizer, Train
from kzoo.training.recipe import Recipe, name_recipe


@name_recipe
def cubes_gqn() -> Recipe:
    """A tiny GQN of rendered cubes at 16x16. Offline, and under 5 minutes on 2 cores."""
    overrides = {
        "smaller": None,
        "model.image_size": 16,
        "model.max_views": 6,
        "model.initial_sigma": 0.5,
        "model.final_sigma": 0.3,
        "optimizer.learning_rate": 3e-3,
        "optimizer.clip_norm": 50,
        "train.steps": 4_000,
    }
    return cubes_gqn_small().override(overrides)


@name_recipe
def cubes_gqn_small() -> Recipe:
    """A small GQN of rendered cubes. Offline, and under an hour on 2 cores."""
    return Recipe(
        name="cubes_gqn_small",
        smaller="cubes_gqn",
        model=GQNConfig(
            image_size=32,
            decoder_steps=3,
            state_width=32,
            latent_width=1,
            canvas_width=8,
            scene_width=64,
            share_generator=True,
            share_inference=True,
            max_views=5,
            initial_sigma=0.4,  # anneals upward: a high initial sigma collapses the latents
            final_sigma=0.85,
            sigma_share=0.5,
        ),
        data=Data(source="cubes:antialias=true"),
        optimizer=Optimizer(
            learning_rate=4e-3,
            beta_2=0.99,
            epsilon=1e-8,
            warmup_steps=100,
            decay="cosine",
            clip_norm=200,
        ),
        train=Train(
            steps=11_000,
            batch_size=16,
            checkpoint_every_steps=1_000,
            best_checkpoint_by="val_prior_mse",
        ),
        monitor=Monitor(every_steps=1_000),
    )


@name_recipe
def shepard_metzler5_gqn() -> Recipe:
    """The paper's GQN of DeepMind's objects of 5 cubes."""
    return Recipe(
        name="shepard_metzler5_gqn",
        smaller="cubes_gqn_small",
        model=GQNConfig(
            image_size=64,
            decoder_steps=12,
            state_width=128,
            latent_width=3,
            canvas_width=128,
            scene_width=256,
            max_views=15,
        ),
        data=Data(source="gqn-dataset/shepard_metzler_5_parts"),
        optimizer=Optimizer(
            learning_rate=5e-4, epsilon=1e-8, decay="linear", decay_share=0.8, final_rate_share=0.1
        ),
        train=Train(
            steps=2_000_000,
            batch_size=36,
            checkpoint_every_steps=10_000,
            best_checkpoint_by="val_prior_mse",
        ),
        monitor=Monitor(every_steps=10_000),
    )


def _make_paper_recipe(dataset_name: str, max_views: int) -> Recipe:
    overrides = {"data.source": f"gqn-dataset/{dataset_name}", "model.max_views": max_views}
    return shepard_metzler5_gqn().override(overrides)


@name_recipe
def shepard_metzler7_gqn() -> Recipe:
    """The paper's GQN of DeepMind's objects of 7 cubes."""
    return _make_paper_recipe("shepard_metzler_7_parts", 15)


@name_recipe
def rooms_ring_gqn() -> Recipe:
    """The paper's GQN of rooms seen from a ring."""
    return _make_paper_recipe("rooms_ring_camera", 5)


@name_recipe
def rooms_free_gqn() -> Recipe:
    """The paper's GQN of rooms seen by a free camera."""
    return _make_paper_recipe("rooms_free_camera_no_object_rotations", 5)


@name_recipe
def rooms_rotated_gqn() -> Recipe:
    """The paper's GQN of rooms with rotated objects, downsampled from 128x128 to 64x64."""
    return _make_paper_recipe("rooms_free_camera_with_object_rotations", 5)


@name_recipe
def jaco_gqn() -> Recipe:
    """The paper's GQN of a robot arm and a ball."""
    return _make_paper_recipe("jaco", 7)


@name_recipe
def mazes_gqn() -> Recipe:
    """The paper's GQN of mazes, downsampled from 84x84 to 64x64."""
    return _make_paper_recipe("mazes", 20)
