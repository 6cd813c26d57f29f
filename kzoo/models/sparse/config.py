"""The settings of `Sparse` and `SparseClassifier`."""

import itertools
import math
import re
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from kzoo.core.config import Fraction, NonNegative, PictureModelConfig, Positive, PositiveCount
from kzoo.data.dataset import Dataset
from kzoo.models.sparse.labels import add_label_noise, prepare_labels
from kzoo.pruning.config import Sparsity

UnitInterval = Annotated[float, Field(ge=0, le=1)]

_NETWORKS = "mlp, resnet20 (or 8, 14, 32, 44, 56), or vgg11 (or 13, 16, 19) with an optional _bn"
_MAX_DEPTH = 1202


class SparseConfig(Sparsity):
    """The options of `Sparse`, in addition to those of `Sparsity`."""

    sparsifier: Literal["safe", "safe+", "admm", "gmp", "iht", "none"] = "safe"
    """The pruning method. `safe+` scales magnitudes by input activations; `none` trains densely."""
    penalty: NonNegative | None = None
    """λ, the penalty on the distance to the sparse copy in SAFE and ADMM. None scales it by 1/T."""
    penalty_schedule: Literal["constant", "linear", "cosine"] | None = None
    """The ramp of λ from 0 to `penalty`. None selects `cosine` for SAFE, `constant` for ADMM."""
    dual_update_steps: PositiveCount = 32
    """K, the number of steps between updates of the sparse copy z and the dual variable u."""
    radius: NonNegative = 0.1
    """ρ, the norm of SAFE's weight perturbation. At 0, a step computes only one gradient."""
    calibration_examples: PositiveCount = 1024
    """The number of training examples that `safe+` measures activations on, before step 0."""
    zero_bias: bool = False
    """Whether SAFE and ADMM fix biases and batch norm offsets at 0, as the authors' code does."""
    steps: PositiveCount | None = None
    """T, the schedule length. None selects a recipe's `train.steps`, or that of the first `fit`."""

    @property
    def has_dual(self) -> bool:
        """Whether the network stays dense, with a penalty on its distance to a sparse copy."""
        return self.sparsifier in ("safe", "safe+", "admm")


class SparseClassifierConfig(SparseConfig, PictureModelConfig):
    """Settings of `SparseClassifier`, in addition to those of `SparseConfig` and `Sparsity`."""

    network: str
    """The architecture: `mlp`, `resnet20` (any depth 6n + 2), or `vgg11` to `vgg19[_bn]`."""
    width: PositiveCount | None = None
    """The channel count of the first stage. None selects 16 for a ResNet and 64 for a VGG."""
    hidden_sizes: Annotated[tuple[PositiveCount, ...], Field(max_length=256)] = (300, 100)
    """The number of units in each hidden layer of the MLP."""
    task: Literal["classification", "regression"] = "classification"
    """Selects the loss: cross-entropy on class labels, or mean squared error on numeric targets."""
    outputs: PositiveCount
    """The number of classes, or of values to predict."""
    pixel_mean: tuple[float, ...] = (0.0,)
    """The mean that the network subtracts from pixel / 255: one value, or one per channel."""
    pixel_std: tuple[Positive, ...] = (1.0,)
    """The standard deviation that the network divides pixel / 255 − `pixel_mean` by."""
    crop_padding: Annotated[int, Field(ge=0, le=1024)] = 0
    """The padding in pixels, filled with `pixel_mean`, for random crops of training images."""
    random_flip: bool = False
    """Whether to flip each training image horizontally with probability 0.5."""
    rand_augment: UnitInterval = 0.0
    """The `factor` of Keras' `RandAugment`. 0 disables the layer."""
    mix_up: NonNegative = 0.0
    """The `alpha` of Keras' `MixUp`. 0 disables the layer."""
    cut_mix: UnitInterval = 0.0
    """The `factor` of Keras' `CutMix`. 0 disables the layer."""
    label_noise: UnitInterval = 0.0
    """The probability that a training label is replaced, once per run, seeded by `train.seed`."""
    label_noise_kind: Literal["uniform", "asymmetric"] = "uniform"
    """The replacement label: any other class, or a similar CIFAR-10 class (9→1, 2→0, 3↔5, 4→7)."""
    eval_sparsities: tuple[Fraction, ...] = ()
    """Additional sparsities that an evaluation prunes the trained network to and measures."""
    corruptions: str | None = None
    """The directory of CIFAR-10-C, or of a dataset with the same layout, to evaluate on."""
    corruption_severity: Annotated[int, Field(ge=1, le=5)] = 3
    """The severity level to evaluate, which selects one fifth of each file in `corruptions`."""
    attacks: tuple[Literal["linf", "l2"], ...] = ()
    """The norms in which an evaluation attacks the pruned network by PGD."""
    attack_steps: PositiveCount = 10
    """The number of PGD steps in each attack."""
    attack_bound: NonNegative | None = None
    """The maximum perturbation norm, for pixels in [0, 1]. None: 1/255 (`linf`) or 3/255 (`l2`)."""
    attack_step_share: Positive = 0.25
    """The PGD step size, as a fraction of `attack_bound`."""

    def check(self) -> None:
        super().check()
        resnet = re.fullmatch(r"resnet(\d{1,4})", self.network)
        depth = int(resnet[1]) if resnet else 0
        is_resnet = depth >= 8 and depth % 6 == 2
        is_vgg = bool(re.fullmatch(r"vgg(11|13|16|19)(_bn)?", self.network))
        self._require(is_resnet or is_vgg or self.network == "mlp", "network", f"be {_NETWORKS}")
        self._require(depth <= _MAX_DEPTH, "network", f"have at most {_MAX_DEPTH} layers")
        if is_vgg:
            self._require(min(self.image_shape[:2]) >= 32, "image_size", "be at least 32 for a VGG")
        for name in ("pixel_mean", "pixel_std"):
            is_valid = len(getattr(self, name)) in (1, self.image_channels)
            self._require(is_valid, name, "have 1 value, or one for each of `image_channels`")
        if self.task == "regression":
            self._require(not self.label_noise, "label_noise", "be 0 with task='regression'")
        if self.rand_augment:
            self._require(self.image_channels == 3, "image_channels", "be 3 for `rand_augment`")

    def get_resume_mutable_fields(self) -> tuple[str, ...]:
        prefixes = "eval_", "corruption", "attack", "tuning_"
        return tuple(name for name in self.__dataclass_fields__ if name.startswith(prefixes))

    @property
    def class_count(self) -> int:
        return self.outputs if self.task == "classification" else 0

    def estimate_parameter_count(self) -> int:
        if self.network == "mlp":
            sizes = math.prod(self.image_shape), *self.hidden_sizes, self.outputs
            return sum(a * b for a, b in itertools.pairwise(sizes))
        if self.network.startswith("resnet"):
            blocks, width = int(self.network.removeprefix("resnet")) // 6, self.width or 16
            stem = 9 * self.image_channels * width
            return stem + (378 * blocks - 80) * width**2 + 4 * width * self.outputs
        width, (height, image_width, _) = self.width or 64, self.image_shape
        convolutions = {11: 2250, 13: 2295, 16: 3591, 19: 4887}[int(self.network[3:5])] * width**2
        features = 8 * width * (height // 32) * (image_width // 32)
        return convolutions + 512 * (features + 512 + self.outputs)

    def prepare_data(self, dataset: Dataset, seed: int) -> Dataset:
        dataset = prepare_labels(dataset, self.task, self.outputs)
        if self.label_noise:
            dataset = add_label_noise(dataset, self.label_noise, self.label_noise_kind, seed)
        return dataset

    def random_batch(self, size: int) -> tuple[Any, ...]:
        labels = np.arange(size, dtype="int32") % self.outputs
        targets = np.eye(self.outputs, dtype="float32")[labels]
        return *super().random_batch(size), targets if self.task == "regression" else labels
