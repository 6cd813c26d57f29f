"""Recipes for sparse training (Lee et al., 2025). `model.sparsifier` chooses the method."""

from kzoo.data import Data
from kzoo.models import SparseClassifierConfig
from kzoo.training.config import Monitor, Optimizer, Train
from kzoo.training.recipe import Recipe, name_recipe

_CIFAR_STEPS_PER_EPOCH = 391


@name_recipe
def digits_safe() -> Recipe:
    """A small MLP of 8x8 handwritten digits, 90% sparse by SAFE. Offline, and under a minute."""
    overrides = {
        "smaller": None,
        "data.source": "digits",
        "data.held_out_share": 0.2,
        "model.image_size": 8,
        "model.hidden_sizes": (128, 64),
        "model.penalty": None,
        "train.steps": 3_000,
        "train.batch_size": 64,
        "train.checkpoint_every_steps": 1_000,
        "monitor.every_steps": 1_000,
    }
    return fashion_safe().override(overrides)


@name_recipe
def fashion_safe() -> Recipe:
    """LeNet-300-100 on Fashion-MNIST, 90% sparse by SAFE. About a minute on 2 cores."""
    return Recipe(
        name="fashion_safe",
        smaller="digits_safe",
        model=SparseClassifierConfig(
            image_size=28,
            image_channels=1,
            network="mlp",
            outputs=10,
            sparsity=0.9,
            penalty=5e-3,
            dual_update_steps=4,
            radius=0.02,
            eval_sparsities=(0.5, 0.8, 0.9, 0.95, 0.98, 0.99),
        ),
        data=Data(source="fashion_mnist"),
        optimizer=Optimizer(
            name="sgd", learning_rate=0.1, weight_decay=1e-4, warmup_share=0.025, decay="cosine"
        ),
        train=Train(
            steps=4_000, batch_size=128, checkpoint_every_steps=2_000, best_checkpoint_by="val_loss"
        ),
        monitor=Monitor(every_steps=2_000),
    )


@name_recipe
def mnist_safe() -> Recipe:
    """LeNet-300-100 on MNIST, 90% sparse by SAFE, as for the paper's weight histograms."""
    return fashion_safe().override({"data.source": "mnist"})


@name_recipe
def cifar_safe_small() -> Recipe:
    """An 8-layer ResNet on CIFAR-10, 90% sparse by SAFE. Under ten minutes on 2 cores."""
    overrides = {
        "smaller": "fashion_safe",
        "model.network": "resnet8",
        "model.width": 16,
        "model.sparsity": 0.9,
        "model.penalty": None,
        "model.dual_update_steps": 8,
        "model.radius": 0.05,
        "model.zero_bias": False,
        "model.tuning_examples": 2_000,
        "model.eval_sparsities": (0.5, 0.8, 0.9, 0.95),
        "optimizer.decay_share": 1.0,
        "train.steps": 2_000,
        "train.batch_size": 64,
        "train.checkpoint_every_steps": 1_000,
        "monitor.every_steps": 1_000,
    }
    return cifar_safe().override(overrides)


@name_recipe
def cifar_safe() -> Recipe:
    """The paper's ResNet-20 of double width on CIFAR-10, 95% sparse by SAFE."""
    return Recipe(
        name="cifar_safe",
        smaller="cifar_safe_small",
        model=SparseClassifierConfig(
            image_size=32,
            network="resnet20",
            width=32,
            outputs=10,
            pixel_mean=(0.4914, 0.4822, 0.4465),
            pixel_std=(0.2023, 0.1994, 0.2010),
            crop_padding=4,
            random_flip=True,
            sparsity=0.95,
            penalty=1e-3,
            zero_bias=True,
        ),
        data=Data(source="cifar10"),
        optimizer=Optimizer(
            name="sgd",
            learning_rate=0.1,
            epsilon=1e-8,
            weight_decay=1e-4,
            warmup_share=5 / 200,
            decay="cosine",
            decay_share=195 / 200,
        ),
        train=Train(
            steps=200 * _CIFAR_STEPS_PER_EPOCH,
            batch_size=128,
            checkpoint_every_steps=5 * _CIFAR_STEPS_PER_EPOCH,
            best_checkpoint_by="val_error",
        ),
        monitor=Monitor(every_steps=5 * _CIFAR_STEPS_PER_EPOCH),
    )


_300_EPOCHS = {
    "train.steps": 300 * _CIFAR_STEPS_PER_EPOCH,
    "optimizer.warmup_share": 5 / 300,
    "optimizer.decay_share": 295 / 300,
}
_VGG = {"model.network": "vgg19_bn", "model.width": 64}


@name_recipe
def cifar_vgg_safe() -> Recipe:
    """The paper's VGG-19 with batch norm on CIFAR-10, 95% sparse by SAFE."""
    return cifar_safe().override(_300_EPOCHS | _VGG | {"model.penalty": 1e-4})


@name_recipe
def cifar_noisy_safe() -> Recipe:
    """The paper's ResNet-20 on CIFAR-10 with 50% label noise, 70% sparse by SAFE."""
    return cifar_safe().override({"model.label_noise": 0.5, "model.sparsity": 0.7})


@name_recipe
def cifar100_safe() -> Recipe:
    """The paper's ResNet-32 of double width on CIFAR-100, 95% sparse by SAFE."""
    overrides = {
        **_300_EPOCHS,
        "data.source": "cifar100",
        "model.network": "resnet32",
        "model.outputs": 100,
        "model.pixel_mean": (0.5071, 0.4867, 0.4408),
        "model.pixel_std": (0.2675, 0.2565, 0.2761),
    }
    return cifar_safe().override(overrides)


@name_recipe
def cifar100_vgg_safe() -> Recipe:
    """The paper's VGG-19 with batch norm on CIFAR-100, 95% sparse by SAFE."""
    return cifar100_safe().override(_VGG)
