"""Recognizing the directories of a data set's splits by their names."""

import collections
import re
from collections.abc import Collection
from typing import NamedTuple

# In order of preference.
_TRAIN_WORDS = ("train", "training", "trn", "trainval", "trainvalid")
_HELD_OUT_WORDS = (
    *("val", "valid", "validation", "validate", "validating", "dev"),
    *("eval", "evaluation", "evaluate", "heldout", "holdout", "test", "testing", "tst"),
)
_UNUSED_WORDS = (
    *("unlabeled", "unlabelled", "unsup", "extra", "sample", "samples"),
    *("pred", "predict", "prediction", "predictions", "inference"),
)
_SPLIT_WORDS = _TRAIN_WORDS + _HELD_OUT_WORDS + _UNUSED_WORDS
_GENERIC_WORDS = (
    *("set", "sets", "data", "dataset", "split", "dir", "folder", "files"),
    *("image", "images", "img", "imgs", "public", "private", "final"),
)
_SPLIT_WORD = re.compile(f"({'|'.join(_SPLIT_WORDS)})(?:{'|'.join(_GENERIC_WORDS)})?")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")


class SplitDirectories(NamedTuple):
    """The directory names of each split. `held_out` may be empty."""

    train: list[str]
    held_out: list[str]


def find_split_directories(names: Collection[str]) -> SplitDirectories | None:
    """Finds names that differ only in the split, such as `TrainSet` and `TestSet`.

    Without a training split, `train` lists the preferred held-out split.
    """
    groups: dict[tuple[str, ...], dict[str, list[str]]]
    for ignore_numbers in (False, True):  # the second pass pairs `train2017` with `val2014`
        groups = collections.defaultdict(lambda: collections.defaultdict(list))
        for name in sorted(names, key=lambda name: (len(name), name)):
            if parsed := _parse_split_name(name, ignore_numbers):
                split_word, other_words = parsed
                groups[other_words][split_word].append(name)
        for group in groups.values():
            splits = _select_splits(group)
            if splits.train and splits.held_out:
                return splits

    # A lone `train` or `test` is a class if any other directory is one.
    for group in groups.values():
        splits = _select_splits(group)
        if sum(map(len, group.values())) == len(set(names) - {""}) > 1 and any(splits):
            return SplitDirectories(splits.train or splits.held_out, [])
    return None


def _select_splits(group: dict[str, list[str]]) -> SplitDirectories:
    train = next((group[word] for word in _TRAIN_WORDS if word in group), [])
    held_out = next((group[word] for word in _HELD_OUT_WORDS if word in group), [])
    return SplitDirectories(train, held_out)


def _parse_split_name(name: str, ignore_numbers: bool) -> tuple[str, tuple[str, ...]] | None:
    """Returns the word that names the split, and the words that identify the data set."""
    name = re.sub(r"(?i)(held|hold)[-_ ]?out", "holdout", name)
    name = re.sub(r"(?i)train[-_ +]?val(id)?(?![a-z])", "trainval", name)
    words = [word.lower() for word in _WORD.findall(name)]
    matches = [match for word in words if (match := _SPLIT_WORD.fullmatch(word))]
    if not matches:
        return None
    split = min(matches, key=lambda match: match[1] in _UNUSED_WORDS)
    words.remove(split[0])
    words = [word for word in words if word not in _GENERIC_WORDS]
    return split[1], tuple(word for word in words if not (ignore_numbers and word.isdigit()))
