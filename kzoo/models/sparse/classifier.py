"""`SparseClassifier`: one of the paper's networks, with its loss and augmentation."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.errors import DataError
from kzoo.core.logs import Logs
from kzoo.core.model import portable
from kzoo.core.noise import Noise
from kzoo.core.pixels import validate_image_shape
from kzoo.core.state import add_replicated_weight, assign_values, snapshot_values
from kzoo.models.sparse.augmentation import Augmentation
from kzoo.models.sparse.base import SparseModel
from kzoo.models.sparse.config import SparseClassifierConfig
from kzoo.models.sparse.examiner import SparseExaminer
from kzoo.models.sparse.figures import plot_kernels
from kzoo.models.sparse.labels import validate_labels
from kzoo.models.sparse.networks import build_network
from kzoo.models.sparse.objective import compute_example_metrics, encode_targets
from kzoo.ops.keras_overrides import compile_network_pass, use_cpu_kernels
from kzoo.pruning.compression import save_compressed
from kzoo.pruning.pruner import InputReader, Pruner


@keras.saving.register_keras_serializable("kzoo")
class SparseClassifier(SparseModel):
    """An MLP, ResNet or VGG under a sparsifier, for classification or regression.

    `fit` and `evaluate` take `(batch, height, width, channels)` pixels from 0 to 255, and labels.
    """

    config_class = SparseClassifierConfig
    config: SparseClassifierConfig
    examiner_class = SparseExaminer

    def create_layers(self, rng: np.random.Generator) -> None:
        self.network = build_network(self.config, self.seed, self.dtype_policy.name)
        self.augmentation = Augmentation(self.config, rng)
        self.objective_logs = ("accuracy",) if self.config.task == "classification" else ()
        super().create_layers(rng)
        statistics = enumerate(snapshot_values(self.pruner.calibrator.statistics))
        self.tuned = [add_replicated_weight(self, f"tuned_{index}", x) for index, x in statistics]
        self._compiled_augment = compile_network_pass(self.augmentation, self._augment_images)

    def compute_objective(
        self, x: Any, y: Any, sample_weight: Any, training: bool
    ) -> tuple[Tensor, Logs]:
        metrics = compute_example_metrics(self.network(x, training=training), y, self.config.task)
        logs = {name: ops.mean(values) for name, values in metrics.items()}
        return logs.pop("loss"), logs

    @portable
    def train_step(self, x: Tensor, y: Tensor) -> Logs:
        images, targets = self._to_float_images(x), encode_targets(y, self.config)
        images, targets = self.augmentation.augment_batch(images, targets, self.noise(x.shape[0]))
        return self.run_sparsifier_step(images, targets)

    @portable
    def test_step(self, x: Tensor, y: Tensor) -> Logs:
        images, targets = self._to_float_images(x), encode_targets(y, self.config)
        with use_cpu_kernels(self.network):
            loss, logs = self.compute_objective(images, targets, None, False)
        return {"loss": loss, **logs}

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        return self.network(self._to_float_images(x), training=training)

    def _to_float_images(self, x: Tensor) -> Tensor:
        return ops.reshape(ops.cast(x, "float32"), (-1, *self.config.image_shape))

    def augment_inputs(self, read_inputs: InputReader) -> InputReader:
        def read_augmented() -> Iterator[Tensor]:
            for index, x in enumerate(read_inputs()):
                yield self._compiled_augment(x, self.noise_key, np.int32(index))

        return read_augmented

    def _augment_images(self, x: Tensor, key: Tensor, index: Tensor) -> Tensor:
        noise = Noise.of(key, ops.arange(x.shape[0], dtype="int32")).fold("tuning").fold(index)
        targets = ops.zeros((x.shape[0], 1))
        return self.augmentation.augment_batch(self._to_float_images(x), targets, noise)[0]

    def initialize_sparsifier(self, read_inputs: InputReader) -> None:
        super().initialize_sparsifier(lambda: map(self._to_float_images, read_inputs()))

    def build_evaluation_network(self) -> tuple[keras.Model, Pruner]:
        """Builds a float32 network and its pruner, so that pruning does not affect training."""
        network = build_network(self.config, self.seed, "float32")
        return network, Pruner(network, self.config)

    def get_dense_weights(self) -> list[keras.Variable]:
        """Returns the network's weights before the final pruning: their EMA, if there is one."""
        return (self.network if self.average is None else self.average).weights

    def delivered(self) -> keras.Model:
        """Returns the pruned network of a run's checkpoint, as a standard float32 Keras model."""
        network, pruner = self.build_evaluation_network()
        assign_values(network.weights, snapshot_values(self.get_dense_weights()))
        if self.config.sparsifier != "none":
            pruner.assign_projection(pruner.project_kernels(pruner.target_counts, self.importance))
            assign_values(pruner.calibrator.statistics, snapshot_values(self.tuned))
        if self.class_names:
            network.class_names = tuple(self.class_names)
        return network

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"planned_steps": self.planned_steps}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        model = super().from_config({k: x for k, x in config.items() if k != "planned_steps"})
        model.planned_steps = config.get("planned_steps", model.planned_steps)
        return model

    def save_delivered(self, path: Path) -> None:
        save_compressed(self.delivered(), path)

    def pictures(self, count: int, seed: int = 0, examples: Any = None) -> dict[str, np.ndarray]:
        """Plots the weight distribution, and the density of each kernel at the target sparsity."""
        masks = self.pruner.project_kernels(self.pruner.target_counts, self.importance)[1]
        return {"kernels": plot_kernels(self.pruner.kernels, map(ops.convert_to_numpy, masks))}

    def check_inputs(self, x: Any) -> None:
        x = x if isinstance(x, np.ndarray) else ops.convert_to_numpy(x)
        validate_image_shape(x, self.config.image_shape)
        low, high = (float(x.min()), float(x.max())) if x.size else (0, 0)
        if not (low >= 0 and high <= 255) or 0 < high <= 1:
            raise DataError(
                f"`x` must contain pixels from 0 to 255. Received: {x.dtype} pixels that span "
                f"[{low:g}, {high:g}]."
            )

    check_call_inputs = check_inputs

    def check_labels(self, y: Any, x: Any) -> None:
        labels = None if y is None else ops.convert_to_numpy(y)
        validate_labels(labels, self.config.task, self.config.outputs)

    def couples_examples(self) -> bool:
        return bool(self.pruner.calibrator.statistics)

    def bytes_per_example(self) -> int:
        return 4 * 3 * sum(math.prod(layer.output.shape[1:]) for layer in self.network.layers)
