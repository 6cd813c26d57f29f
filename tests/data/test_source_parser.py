"""Parsing each syntax of a source."""

from pathlib import Path

import numpy as np
import pytest

from kzoo.core.errors import DataError
from kzoo.data.arrays import Arrays
from kzoo.data.source_parser import (
    BuiltinSource,
    InlineSource,
    PathSource,
    TfdsSource,
    parse_source,
)
from kzoo.data.sources import read_source_arrays

pytestmark = pytest.mark.once

ARRAYS = Arrays(np.zeros((2, 4, 4), "uint8"))


@pytest.mark.parametrize("allow_split", [False, True])
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("digits", BuiltinSource("digits", "digits")),
        ("builtin:mnist", BuiltinSource("builtin:mnist", "mnist")),
        ("cubes:parts=7", BuiltinSource("cubes:parts=7", "cubes", "parts=7")),
        ("tfds: lsun/bedroom", TfdsSource("lsun/bedroom")),
        (ARRAYS, InlineSource(ARRAYS)),
        (repr(ARRAYS), InlineSource(None)),
    ],
)
def test_parses_names_and_arrays(source, expected, allow_split):
    assert parse_source(source, allow_split=allow_split) == expected


@pytest.mark.parametrize("source", ["./digits", Path("digits"), "builtin:other", "mnist:test"])
def test_other_sources_are_paths(source):
    assert parse_source(source) == PathSource(str(source), Path(source).resolve())


@pytest.mark.parametrize("split", ["train", "test"])
def test_suffix_selects_split_unless_directory_exists(split):
    actual = parse_source(f"mnist:{split}", allow_split=True)
    assert actual == BuiltinSource("mnist", "mnist", split=split)
    source = f"a.npz:{split}"
    actual = parse_source(source, allow_split=True)
    assert actual == PathSource("a.npz", Path("a.npz").resolve(), split)
    Path(source).mkdir()
    assert parse_source(source, allow_split=True) == PathSource(source, Path(source).resolve())


def test_reads_link_to_array_file_without_suffix():
    np.save("a.npy", ARRAYS.images)
    Path("a.npy").symlink_to(Path("a.npy").rename("blob"))
    assert read_source_arrays(parse_source("a.npy"), "data.source") == (ARRAYS, None)


@pytest.mark.parametrize(
    ("source", "message"),
    [(repr(ARRAYS), "Set data.source again"), ("tfds:mnist", "Received: 'tfds:mnist'")],
)
def test_rejects_source_without_arrays(source, message):
    with pytest.raises(DataError, match=message):
        read_source_arrays(parse_source(source), "data.source")
