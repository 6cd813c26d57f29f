"""Reads the cases in `tests/reference`, or in the directory that `KZOO_REFERENCE_DIR` names."""

import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from keras import ops

from tests.toys import SLOW_IF_COMPILED

ROOT = Path(os.environ.get("KZOO_REFERENCE_DIR") or Path(__file__).parent / "reference")


# These compile too slowly for `make test`. torch, which compiles nothing, always runs them.
LARGE_CASES = {
    *("cifar_paper_forward", "cifar_wide_swish", "options_train", "paper_depth", "rgb_fit"),
    *("tower_full_width", "tower_corrected", "pool_shared", "pretrain", "vgg11_bn"),
}
# A case with gradients from each family, which runs under the default compiler settings.
OPTIMIZED_CASES = {"small_defaults", "stacked_cond", "rgb_canvas", "losses", "mlp_steps"}


def get_marks(case_name):
    if case_name in OPTIMIZED_CASES:
        return [pytest.mark.optimized]
    return SLOW_IF_COMPILED if case_name in LARGE_CASES else []


def list_cases(family):
    paths = sorted((ROOT / family).glob("*.json"))
    assert paths, f"{ROOT / family} contains no reference cases"
    return [
        pytest.param(
            path,
            id=f"{family}-{path.stem}",
            marks=get_marks(path.stem),
        )
        for path in paths
    ]


def relative_error(actual, expected):
    actual, expected = (np.asarray(ops.convert_to_numpy(x), "float64") for x in (actual, expected))
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-300)


class Case:
    def __init__(self, path):
        self.spec = json.loads(path.read_text())
        self.config = self.spec["config"]
        with np.load(path.with_suffix(".npz")) as arrays:
            self.inputs = {k[3:]: arrays[k] for k in arrays if k.startswith("in/")}
            self.outputs = {k[4:]: arrays[k] for k in arrays if k.startswith("out/")}

    def weights(self):
        weights = {}
        for spec in self.spec["weights"]:
            rng = np.random.RandomState(zlib.crc32(f"{self.spec['seed']}/{spec['name']}".encode()))
            value = spec["mean"] + spec["std"] * rng.standard_normal(spec["shape"])
            weights[spec["name"]] = value.astype("float32")
        return weights

    def has_outputs(self, *prefixes):
        return any(name.startswith(prefixes) for name in self.outputs)

    def check(self, actual):
        """Asserts that `actual` contains every output of the case, within its tolerance."""
        assert self.outputs
        errors = {
            name: relative_error(actual[name], expected) for name, expected in self.outputs.items()
        }
        mismatches = {name: e for name, e in errors.items() if not e <= self.spec["tolerance"]}
        print(f"largest error: {max(errors.values()):.1e} of {self.spec['tolerance']}")
        assert not mismatches, mismatches
