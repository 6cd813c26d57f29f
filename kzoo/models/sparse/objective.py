"""The loss and the metrics of `SparseClassifier`."""

from keras import ops

from kzoo.core.backend import Tensor
from kzoo.models.sparse.config import SparseClassifierConfig


def encode_targets(labels: Tensor, config: SparseClassifierConfig) -> Tensor:
    """Returns `(batch, outputs)` float32 regression targets or class probabilities."""
    rows = ops.reshape(labels, (labels.shape[0], -1))
    if config.task == "regression" or rows.shape[1] > 1:
        return ops.cast(rows, "float32")
    return ops.one_hot(ops.cast(rows[:, 0], "int32"), config.outputs, dtype="float32")


def compute_example_metrics(outputs: Tensor, targets: Tensor, task: str) -> dict[str, Tensor]:
    """Returns the `(batch,)` float32 `loss` and, for classification, `accuracy`."""
    outputs = ops.cast(outputs, "float32")
    if task == "regression":
        return {"loss": ops.mean(ops.square(outputs - targets), axis=1)}
    return {
        "loss": -ops.sum(targets * ops.log_softmax(outputs), axis=1),
        "accuracy": ops.cast(ops.argmax(outputs, 1) == ops.argmax(targets, 1), "float32"),
    }
