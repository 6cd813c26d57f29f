"""Micro-batches follow an accelerator's memory, which these tests simulate."""

import json
from pathlib import Path

import numpy as np
import pytest

import kzoo
from kzoo.core import backend, micro_batches
from tests.test_contract import REDUCED_MODELS, SHORT_RUN
from tests.toys import InjectedError, RunAtStep, load_final_state, raise_injected_error

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("no_curves")]


@pytest.mark.parametrize(("memory_gb", "expected_gb"), [(16, 6.4), (80, 38.4), (None, 2**33 / 1e9)])
def test_budget_is_half_of_the_memory_beside_the_state(memory_gb, expected_gb, monkeypatch):
    monkeypatch.setattr(backend, "is_cpu", lambda: False)
    monkeypatch.setattr(backend, "get_device_memory", lambda: memory_gb and memory_gb * 10**9)
    assert micro_batches.compute_activation_budget(10**8) / 1e9 == expected_gb


def test_run_resumes_exactly_with_more_memory(monkeypatch):
    recipe = kzoo.recipes.digits_ebm().override(SHORT_RUN | REDUCED_MODELS["digits_ebm"])
    recipe = recipe.override({"train.steps": 3})
    with monkeypatch.context() as patch:
        budget = 2 * recipe.build(compile=False).bytes_per_example()
        patch.setattr("kzoo.core.model.compute_activation_budget", lambda _: budget)
        recipe.fit("uninterrupted")
        with pytest.raises(InjectedError):
            recipe.fit("resumed", [RunAtStep(3, raise_injected_error)])
    recipe.fit("resumed")
    np.testing.assert_equal(load_final_state("resumed"), load_final_state("uninterrupted"))
    assert json.loads(Path("resumed/run.json").read_text())["micro_batch_sizes"] == {"all": 2}
