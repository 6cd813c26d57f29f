"""Class names, and matching the classes of a data set with those of a run."""

import dataclasses
import json
import os
import re
import zipfile
from collections.abc import Callable, Sequence

import numpy as np

from kzoo.core.errors import DataError
from kzoo.core.paths import expand_path
from kzoo.data.dataset import Dataset, ImageSplit
from kzoo.data.listing import format_truncated_list
from kzoo.io.files import translate_read_errors

UNLABELED = -1
"""The label of a held-out image that is in no class directory."""

METADATA_FILE_NAME = "metadata.json"
"""The member of a `.keras` file in which an export records its `class_names`."""

_INDEXED_NAME = re.compile(r"\D*(\d{1,6})\D*")


def read_class_names(path: str | os.PathLike[str]) -> tuple[str, ...]:
    """Returns the name of each output of an exported classifier, or () if it has no names.

    Args:
        path: A `.keras` file from `Run.export` or `kzoo export`.
    """
    with translate_read_errors(path, "a .keras file"), zipfile.ZipFile(expand_path(path)) as file:
        return tuple(json.loads(file.read(METADATA_FILE_NAME)).get("class_names", ()))


def encode_string_labels(dataset: Dataset) -> Dataset:
    """Replaces string labels by indices into their sorted names, which become `classes`."""
    splits = [split for split in (dataset.train, dataset.held_out) if split is not None]
    labels = [split.labels for split in splits if split.labels is not None]
    if not any(array.ndim == 1 and array.dtype.kind in "USOT" for array in labels):
        return dataset
    names = np.unique(np.concatenate([_convert_to_text(array) for array in labels]))
    return _map_labels(dataset, names.tolist(), lambda x: names.searchsorted(_convert_to_text(x)))


def _convert_to_text(labels: np.ndarray) -> np.ndarray:
    items = labels.tolist()
    return np.array([x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in items])


def match_classes(
    dataset: Dataset, class_names: Sequence[str] | None, *, is_training: bool, strict: bool
) -> Dataset:
    """Renumbers the labels of `dataset`, so that each index denotes the same class as in a run.

    Args:
        dataset: A loaded source, before a held-out split is chosen.
        class_names: The run's classes. Empty if its labels were numbers, and None for a new run.
        is_training: Whether the run will train on `dataset`, and so may learn new classes.
        strict: Whether the model predicts classes, so that an unknown class raises `DataError`.
    """
    if class_names and dataset.implied_class in class_names:
        train = dataclasses.replace(dataset.train, labels=np.zeros(len(dataset.train), int))
        dataset = dataclasses.replace(dataset, train=train, classes=(dataset.implied_class,))
    if not dataset.classes:
        return _name_numeric_labels(dataset, class_names) if class_names else dataset

    train_names = _get_used_names(dataset.train, dataset.classes)
    held_out_names = _get_used_names(dataset.held_out, dataset.classes)
    known = list(train_names if class_names is None else class_names)
    if class_names is not None and not set(dataset.classes) & set(known):
        indices = _parse_indices(dataset.classes, names_only_numbers=bool(known))
        if indices and (not known or max(indices) < len(known)):
            return _renumber(dataset, known, indices)

    # A new class together with a missing one is probably the same class under another name.
    may_add_classes = is_training and bool(known) and set(known) <= set(train_names)
    allowed = {*known, *(train_names if may_add_classes else ())}
    evaluated_names = train_names if dataset.held_out is None else held_out_names
    used_names = train_names + held_out_names if is_training else evaluated_names
    if strict and (unknown := sorted(set(used_names) - allowed)):
        raise _make_unknown_class_error(unknown, known)

    if class_names is None:
        return dataset
    names = list(dict.fromkeys([*known, *train_names, *dataset.classes]))
    index_by_name = {name: index for index, name in enumerate(names)}
    return _renumber(dataset, names, [index_by_name[name] for name in dataset.classes])


def _make_unknown_class_error(unknown: list[str], known: list[str]) -> DataError:
    received = format_truncated_list(unknown, ", ", 10)
    if not known:
        return DataError(
            "The run's classes have numbers and no names, so each class must have its number in "
            f"its name, such as `3` or `3_cat`. Received: {received}."
        )
    expected = format_truncated_list(known, ", ", 20)
    return DataError(
        f"These classes are not among the training classes: {received}. Classes are matched by "
        f"name, so rename or remove them. Training classes: {expected}."
    )


def _parse_indices(names: Sequence[str], names_only_numbers: bool) -> list[int]:
    """Returns the number in each name, such as `digit3`, or [] unless all are distinct."""
    matches = [_INDEXED_NAME.fullmatch(name) for name in names]
    indices = [int(m[1]) for m in matches if m and (m[0] == m[1] or not names_only_numbers)]
    return indices if len(set(indices)) == len(names) else []


def _get_used_names(split: ImageSplit | None, class_names: Sequence[str]) -> list[str]:
    if split is None or split.labels is None:
        return []
    return [class_names[index] for index in np.unique(split.labels) if index != UNLABELED]


def _name_numeric_labels(dataset: Dataset, class_names: Sequence[str]) -> Dataset:
    """Reads integer labels as the run's class names if those are numbers, and else as indices."""
    labels = dataset.train.labels
    if labels is None or labels.ndim != 1 or labels.dtype.kind not in "iuf" or (labels % 1).any():
        return dataset
    numbers = _parse_indices(class_names, names_only_numbers=True)
    table = {number: index for index, number in enumerate(numbers or range(len(class_names)))}

    def convert_labels(labels: np.ndarray) -> np.ndarray:
        if unknown := sorted(set(labels.tolist()) - table.keys()):
            raise _make_unknown_class_error(list(map(str, unknown)), list(class_names))
        return np.array([table[label] for label in labels.tolist()], int)

    return _map_labels(dataset, class_names, convert_labels)


def _renumber(dataset: Dataset, class_names: Sequence[str], indices: list[int]) -> Dataset:
    return _map_labels(dataset, class_names, np.array([*indices, UNLABELED]).__getitem__)


def _map_labels(
    dataset: Dataset, class_names: Sequence[str], convert_labels: Callable[[np.ndarray], np.ndarray]
) -> Dataset:
    def convert_split(split: ImageSplit) -> ImageSplit:
        labels = None if split.labels is None else convert_labels(split.labels)
        return dataclasses.replace(split, labels=labels)

    held_out = None if dataset.held_out is None else convert_split(dataset.held_out)
    train = convert_split(dataset.train)
    return dataclasses.replace(dataset, train=train, held_out=held_out, classes=tuple(class_names))
