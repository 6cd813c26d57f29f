"""Loading a run's data, so that splits, labels and pixel values stay consistent."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kzoo.core.errors import DataError
from kzoo.data import Data, sources
from kzoo.data.classes import match_classes
from kzoo.data.dataset import Dataset
from kzoo.data.membership import (
    Membership,
    count_held_out,
    get_split_order,
    remove_trained,
    split_dataset,
)
from kzoo.training.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class DataRecord:
    """The description of its data that a run stores. Format 1 has only `fingerprint`."""

    fingerprint: str  # of the source when the run was last trained
    class_names: tuple[str, ...] | None = None  # the name of each label index
    bit_depth: int | None = None  # at which 16-bit samples were read, if there were any
    membership: Membership | None = None  # each example's split, unless `split.npz` is missing

    @property
    def is_format_1(self) -> bool:
        return self.class_names is None

    def matches(self, dataset: Dataset) -> bool:
        """Returns whether `dataset` is the data that the run was last trained on."""
        return self.fingerprint in (dataset.fingerprint, dataset.format_1_fingerprint)


class TrainingData(NamedTuple):
    """Each source's splits, the record to store, and whether `data.source` has changed."""

    datasets: dict[Data, Dataset]
    record: DataRecord
    has_changed: bool


def load_training_data(
    recipe: Recipe, stage_data: Sequence[Data], record: DataRecord | None, inherited: Membership
) -> TrainingData:
    """Loads and splits the sources of a recipe and of its stages.

    A new run has no `record`, and has `inherited` the training examples of its initial runs.
    """
    configs = dict.fromkeys([*stage_data, recipe.data])
    loaded = {data: _read_source(recipe, data, record) for data in configs}
    main = loaded[recipe.data]
    has_changed = record is not None and not record.matches(main)
    membership, class_names = inherited, record.class_names if record else None
    if record and record.membership is not None:
        membership = record.membership
    elif record:
        for dataset in loaded.values():
            is_recoverable = record.is_format_1 and not (dataset is main and has_changed)
            membership = _recover_membership(membership, recipe, dataset, is_recoverable)
    loaded[recipe.data] = _match_classes(recipe, main, class_names, is_training=True)

    # One source may contain another's held-out examples, which a second pass moves to training.
    datasets, batch_size = {}, recipe.train.batch_size
    for pass_index in range(2 if len(loaded) > 1 else 1):
        is_resumed = record is not None or pass_index > 0
        for data, source in loaded.items():
            dataset = split_dataset(source, data.held_out_share, batch_size, membership, is_resumed)
            datasets[data], membership = dataset, membership.add(dataset.train, dataset.held_out)
    main = datasets[recipe.data]
    bit_depth = main.bit_depth or (record.bit_depth if record else None)
    record = DataRecord(main.fingerprint, main.classes, bit_depth, membership)
    return TrainingData(datasets, record, has_changed)


class EvaluationData(NamedTuple):
    """A source whose `held_out` split contains only examples that the run has not trained on."""

    dataset: Dataset
    split_name: str  # `held out`, or `all` for a new source whose examples are all evaluated
    is_training_source: bool  # whether the run was last trained on `dataset.train`


def load_evaluation_data(trained: Recipe, recipe: Recipe, record: DataRecord) -> EvaluationData:
    """Loads `recipe.data` for evaluating a run that was trained with the recipe `trained`."""
    dataset = _read_source(recipe, recipe.data, record)
    is_same_source = str(recipe.data.source) == str(trained.resolved().data.source)
    is_training_source = record.matches(dataset)
    if record.membership is None:
        record = _recover_record(record, trained, dataset, is_same_source or is_training_source)
    assert record.membership is not None
    dataset = _match_classes(recipe, dataset, record.class_names, is_training=False)
    if dataset.held_out is not None:
        membership = record.membership
        membership = membership.add(dataset.train) if is_same_source else membership
        return EvaluationData(remove_trained(dataset, membership), "held out", is_training_source)

    # In the run's source, an unknown example may be an edited training example.
    examples, is_trained = dataset.train, record.membership.find_trained(dataset.train)
    is_evaluated = record.membership.find_held_out(examples) if is_same_source else ~is_trained
    min_training_count = 1 if is_same_source else trained.train.batch_size
    has_training_split = is_trained.sum() >= min_training_count
    dataset = dataclasses.replace(
        dataset,
        train=examples.subset(np.flatnonzero(is_trained)) if has_training_split else examples,
        held_out=examples.subset(np.flatnonzero(is_evaluated)),
    )
    return EvaluationData(dataset, "all" if is_evaluated.all() else "held out", is_training_source)


def _read_source(recipe: Recipe, data: Data, record: DataRecord | None) -> Dataset:
    """Reads 16-bit samples at the run's depth, which is 16 for a directory in format 1."""
    if record is not None and data.bit_depth is None and data == recipe.data:
        is_directory = data.path is not None and data.path.is_dir()
        bit_depth = 16 if record.is_format_1 and is_directory else record.bit_depth
        data = data.override({"bit_depth": bit_depth})
    return sources.read_model_source(recipe.model, data)


def _match_classes(
    recipe: Recipe, dataset: Dataset, class_names: Sequence[str] | None, is_training: bool
) -> Dataset:
    class_count = recipe.model.class_count
    is_matched_by_order = class_names is None and not is_training and class_count
    if is_matched_by_order and len(dataset.classes) not in (0, class_count):
        raise DataError(
            f"This run stored no class names, so {recipe.data.source} must have all its "
            f"{class_count} classes. Received: {len(dataset.classes)} classes."
        )
    return match_classes(dataset, class_names, is_training=is_training, strict=bool(class_count))


def _recover_record(
    record: DataRecord, trained: Recipe, dataset: Dataset, is_run_source: bool
) -> DataRecord:
    """Completes a record without a membership from the run's source, if that is unchanged."""
    original = dataset if is_run_source else None
    if original is None and (trained.data.path or trained.data.source == "digits"):
        with contextlib.suppress(DataError):
            original = _read_source(trained, trained.data, record)
    if original is None:
        return dataclasses.replace(record, membership=Membership())
    is_recoverable = record.is_format_1 and record.matches(original)
    if is_run_source and not is_recoverable and original.held_out is None:
        cause = "the data has changed" if record.is_format_1 else "its split.npz is missing"
        raise DataError(
            f"Cannot determine which examples of {trained.data.source} this run held out, since "
            f"{cause}. Restore it, or set `data.source` to examples that it has not trained on."
        )
    membership = _recover_membership(Membership(), trained, original, is_recoverable)
    class_names = original.classes if is_recoverable else record.class_names
    return dataclasses.replace(record, membership=membership, class_names=class_names)


def _recover_membership(
    membership: Membership, recipe: Recipe, dataset: Dataset, is_recoverable: bool
) -> Membership:
    """Adds the split that format 1 derived from indices, or else every example as trained on."""
    examples = dataset.train
    if dataset.held_out is not None or not is_recoverable:
        return membership.add(examples, dataset.held_out)
    min_count = 1 if examples.is_repeatable else recipe.train.batch_size
    count = count_held_out(len(examples), recipe.data.held_out_share, min_count)
    held_out, train = np.split(get_split_order(len(examples)), [count])
    return membership.add(examples.subset(train), examples.subset(held_out))
