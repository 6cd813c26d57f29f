"""Validating the labels of a dataset, and adding label noise."""

import dataclasses
from typing import Any

import numpy as np

from kzoo.core.errors import DataError
from kzoo.data.dataset import Dataset
from kzoo.data.listing import format_truncated_list

SIMILAR_CLASSES = np.array([0, 1, 0, 5, 7, 3, 6, 7, 8, 1])
"""CIFAR-10's asymmetric noise: bird → airplane, deer → horse, truck → automobile, cat ↔ dog."""

_MAX_CONFUSION_MATRIX_CLASSES = 20


def prepare_labels(dataset: Dataset, task: str, outputs: int) -> Dataset:
    """Returns `dataset` with the labels of both splits converted by `validate_labels`."""
    train, held_out = dataset.train, dataset.held_out
    assert held_out is not None
    if train.labels is None or (held_out.labels is None and len(held_out)):
        raise DataError(
            "The images of `data.source` have no labels. Put them in at least two class "
            "subdirectories, or pass arrays as a pair (images, labels)."
        )
    labels = train.labels
    if held_out.labels is not None:
        labels = np.concatenate([labels, held_out.labels])
    if dataset.classes and (labels < 0).any():
        raise DataError("Some held-out images have no class. Move them into class subdirectories.")
    if dataset.classes and task == "regression":
        labels = _parse_targets(dataset.classes)[labels]
    train_labels, held_out_labels = np.split(validate_labels(labels, task, outputs), [len(train)])
    return dataclasses.replace(
        dataset,
        train=dataclasses.replace(train, labels=train_labels),
        held_out=dataclasses.replace(held_out, labels=held_out_labels),
    )


def _parse_targets(class_names: tuple[str, ...]) -> np.ndarray:
    try:
        return np.array(class_names).astype(float)
    except ValueError:
        names = format_truncated_list(list(class_names), ", ", 5)
        raise DataError(
            "Regression requires numeric targets: name each subdirectory by its value, or pass a "
            f"pair (images, targets). Received: {names}."
        ) from None


def validate_labels(labels: Any, task: str, outputs: int) -> np.ndarray:
    """Returns `(count,)` int32 class indices or, for regression, `(count, outputs)` float32."""
    if labels is None:
        raise DataError("The model requires labels: pass `y`, or include them in each batch.")
    labels = np.asarray(labels)
    if labels.dtype.kind not in "buif" or not np.isfinite(labels).all():
        raise DataError(
            "Labels must be finite numbers. "
            f"Received: {labels.dtype} labels with a non-numeric or non-finite value."
        )
    rows = labels.reshape(len(labels), -1)
    if task == "regression":
        if rows.shape[1] != outputs:
            raise DataError(
                f"`model.outputs` must equal the size of a target. Set it to {rows.shape[1]}. "
                f"Received: outputs={outputs}."
            )
        return rows.astype("float32")
    if rows.shape[1] > 1 and np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all():
        rows = rows.argmax(1)[:, None]
    if rows.shape[1] > 1 or (rows < 0).any() or (rows % 1).any():
        raise DataError(
            "Class labels must be non-negative integers or one-hot rows. To predict other values, "
            f"set `model.task` to 'regression'. Received: labels of shape {labels.shape} in "
            f"[{rows.min():g}, {rows.max():g}]."
        )
    if (class_count := int(rows.max()) + 1) > outputs:
        raise DataError(
            f"`model.outputs` must exceed the highest label, {class_count - 1}. Set it to "
            f"{class_count}. Received: outputs={outputs}."
        )
    return rows[:, 0].astype("int32")


def add_label_noise(dataset: Dataset, probability: float, noise_type: str, seed: int) -> Dataset:
    """Returns `dataset` with `corrupt_labels` applied to its training split, and a summary."""
    labels = dataset.train.labels
    assert labels is not None
    noisy_labels = corrupt_labels(labels, probability, noise_type, seed)
    return dataclasses.replace(
        dataset,
        train=dataclasses.replace(dataset.train, labels=noisy_labels),
        messages=(*dataset.messages, _format_confusion_matrix(labels, noisy_labels)),
    )


def corrupt_labels(
    labels: np.ndarray, probability: float, noise_type: str, seed: int
) -> np.ndarray:
    """Replaces each label with `probability`, by a class from 0 to `labels.max()`."""
    class_count, rng = int(labels.max()) + 1, np.random.RandomState([seed, 1])
    if class_count < 2 or (noise_type == "asymmetric" and class_count != len(SIMILAR_CLASSES)):
        raise DataError(
            "`label_noise_kind` requires at least 2 classes if 'uniform', and 10 if 'asymmetric'. "
            f"Received: label_noise_kind={noise_type!r} with {class_count} classes."
        )
    is_replaced = rng.random_sample(len(labels)) < probability
    if noise_type == "asymmetric":
        replacements = SIMILAR_CLASSES[labels]
    else:
        replacements = (labels + rng.randint(1, class_count, len(labels))) % class_count
    return np.where(is_replaced, replacements, labels).astype("int32")


def _format_confusion_matrix(labels: np.ndarray, noisy_labels: np.ndarray) -> str:
    summary = f"label noise changed {np.mean(labels != noisy_labels):.1%}"
    class_count = labels.max() + 1
    if class_count > _MAX_CONFUSION_MATRIX_CLASSES:
        return summary
    counts = np.bincount(labels * class_count + noisy_labels, minlength=class_count**2)
    matrix = counts.reshape(class_count, class_count)
    rows = (" ".join(f"{x:.2f}" for x in row / max(int(row.sum()), 1)) for row in matrix)
    return "\n    ".join([f"{summary}; a row for each true class:", *rows])
