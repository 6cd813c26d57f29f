"""Recipes for the recovery-likelihood energy model (Gao et al., 2021)."""

from kzoo.data import Data
from kzoo.models import RecoveryEBMConfig
from kzoo.training.config import Monitor, Optimizer, Train
from kzoo.training.recipe import Recipe, name_recipe


@name_recipe
def digits_ebm() -> Recipe:
    """Energy model of 8x8 handwritten digits. Offline, and a few minutes on 2 cores."""
    return Recipe(
        name="digits_ebm",
        model=RecoveryEBMConfig(
            image_size=8,
            image_channels=1,
            width=16,
            width_multipliers=(1, 6),
            blocks_per_stage=1,
            num_noise_levels=8,
            langevin_steps=6,
            langevin_step_scale=2.5e-3,
            sampling_steps=60,
            downsampling="convolution",
            shortcut="dense",
            power_iterations=1,
            random_flip=False,
            pixel_noise=0.08,
        ),
        data=Data(source="digits"),
        optimizer=Optimizer(
            learning_rate=1.5e-3,
            beta_1=0.5,
            warmup_steps=100,
            decay="cosine",
            clip_norm=1.0,
            ema_decay=0.997,
        ),
        train=Train(
            steps=7_000,
            batch_size=24,
            checkpoint_every_steps=1_000,
            best_checkpoint_by="val_recovery_error",
        ),
        monitor=Monitor(every_steps=3_500),
    )


@name_recipe
def cifar_ebm_small() -> Recipe:
    """A narrow energy model of CIFAR-10. Under an hour on 2 cores."""
    overrides = {
        "smaller": "digits_ebm",
        "model.width": 32,
        "model.blocks_per_stage": 1,
        "model.langevin_steps": 10,
        "model.langevin_step_scale": 6e-4,
        "model.sampling_steps": 12,
        "model.power_iterations": 1,
        "model.shortcut": "dense",
        "model.pixel_noise": 0.05,
        "optimizer.learning_rate": 4e-4,
        "optimizer.beta_1": 0.5,
        "optimizer.warmup_steps": 100,
        "optimizer.decay": "cosine",
        "optimizer.clip_norm": 1.0,
        "optimizer.ema_decay": 0.997,
        "train.steps": 6_000,
        "train.batch_size": 16,
        "train.checkpoint_every_steps": 500,
        "monitor.every_steps": 1_000,
        "monitor.fid_samples": 0,
        "monitor.fid_every_steps": None,
    }
    return cifar_ebm().override(overrides)


@name_recipe
def cifar_ebm() -> Recipe:
    """The paper's energy model of CIFAR-10."""
    return Recipe(
        name="cifar_ebm",
        smaller="cifar_ebm_small",
        model=RecoveryEBMConfig(
            image_size=32,
            width=128,
            width_multipliers=(1, 2, 2, 2),
            blocks_per_stage=8,
            num_noise_levels=6,
            langevin_steps=30,
            langevin_step_scale=2e-4,
        ),
        data=Data(source="cifar10"),
        optimizer=Optimizer(learning_rate=1e-4, beta_1=0.9, warmup_steps=1_000, ema_decay=0.999),
        train=Train(
            steps=240_000,
            batch_size=256,
            checkpoint_every_steps=5_000,
            best_checkpoint_by="val_recovery_error",
        ),
        monitor=Monitor(every_steps=5_000, fid_samples=2_000, fid_every_steps=40_000),
    )


def _make_paper_recipe(dataset: str, size: int, blocks: int, beta_1: float, steps: int) -> Recipe:
    """Returns `cifar_ebm` with the values that differ in the paper's other experiments."""
    multipliers = {32: (1, 2, 2, 2), 64: (1, 2, 2, 2, 4), 128: (1, 2, 2, 2, 4, 4)}
    overrides = {
        "data.source": f"tfds:{dataset}",
        "model.image_size": size,
        "model.width_multipliers": multipliers[size],
        "model.blocks_per_stage": blocks,
        "optimizer.beta_1": beta_1,
        "train.batch_size": 64 if size == 128 else 128,
        "train.steps": steps,
    }
    return cifar_ebm().override(overrides)


@name_recipe
def celeba_ebm() -> Recipe:
    """The paper's energy model of CelebA faces, at 32x32."""
    return _make_paper_recipe("celeb_a", size=32, blocks=6, beta_1=0.5, steps=880_000)


@name_recipe
def lsun_church64_ebm() -> Recipe:
    """The paper's energy model of LSUN churches, at 64x64."""
    return _make_paper_recipe("lsun/church_outdoor", size=64, blocks=2, beta_1=0.9, steps=960_000)


@name_recipe
def lsun_bedroom64_ebm() -> Recipe:
    """The paper's energy model of LSUN bedrooms, at 64x64."""
    return _make_paper_recipe("lsun/bedroom", size=64, blocks=2, beta_1=0.9, steps=760_000)


@name_recipe
def lsun_church128_ebm() -> Recipe:
    """The paper's energy model of LSUN churches, at 128x128."""
    return _make_paper_recipe("lsun/church_outdoor", size=128, blocks=2, beta_1=0.5, steps=840_000)


@name_recipe
def lsun_bedroom128_ebm() -> Recipe:
    """The paper's energy model of LSUN bedrooms, at 128x128."""
    return _make_paper_recipe("lsun/bedroom", size=128, blocks=5, beta_1=0.5, steps=580_000)
