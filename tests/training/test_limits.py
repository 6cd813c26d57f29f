"""Input that exceeds a limit or is malformed is rejected before anything is allocated."""

import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import kzoo
from kzoo.cli import main
from kzoo.core.config import ModelConfig
from kzoo.core.errors import ConfigError
from kzoo.training.recipe_file import format_recipe, read_recipe
from tests.test_contract import REDUCED_MODELS
from tests.toys import make_toy_recipe

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("no_curves")]

RECIPE = kzoo.recipes.digits_ebm()
EBM_RUN = str(Path(__file__).parents[1] / "formats/1/ebm/run")
ALIASES = ", ".join(["&a0 [1, 1]", *(f"&a{i + 1} [*a{i}, *a{i}, *a{i}]" for i in range(11))])


def read_edited_recipe(old, new):
    text = format_recipe(RECIPE)
    assert old in text
    Path("recipe.yaml").write_bytes(text.replace(old, new).encode())
    return read_recipe(Path("recipe.yaml"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[1, 6]", f"[{ALIASES}]", "10,000 values"),
        ("[1, 6]", "&a [*a]", "contains itself"),
        ("[1, 6]", "[" * 600 + "]" * 600, "16 deep"),
        ("[1, 6]", "[1, 6] #" + "-" * 100_000, "100 kB"),
        ("[1, 6]", "{1: 6}", "width_multipliers"),
        ("[1, 6]", "[1.000, 6]", "ambiguous"),
        ("steps: 7000", "steps: 7.000", "ambiguous"),
        ("steps: 7000", "steps: " + "9" * 5000, "not valid YAML"),
        ("steps: 7000", "steps: !!bool maybe", "not valid YAML"),
        ("steps: 7000", "steps: 2024-13-45", r"train\.steps"),
        ("steps: 7000", "[a]: 1", "Unknown field"),
        ("RecoveryEBMConfig", "[a]", "Unknown model type"),
        ("source: digits", "source: [a, b]", "source"),
        ("name: digits_ebm", "name: a\n---\nname: b", "not valid YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_recipe_file_reports_the_cause(old, new, cause):
    with pytest.raises(ConfigError, match=cause):
        read_edited_recipe(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\t\n"),
        ("\n", " \t# note\r\n\t\r\n"),
        (": ", ":\t"),
        ("[1, 6]", "[&one 1,\t6]"),
        ("clip_norm: 1.0", "clip_norm: 1.000"),
        ("steps: 7000", "steps: 7000.0"),
    ],
)
def test_equivalent_yaml_gives_equal_recipe(old, new):
    assert read_edited_recipe(old, new) == RECIPE


@pytest.mark.parametrize("name", ["007", "2024-13-45", "2024-01-15", "1.10", "true"])
def test_text_field_preserves_literal_text(name):
    assert read_edited_recipe("source: digits", f"source: {name}").data.source == name


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train digits_ebm --model.width 16000", "at most 2,147,483,648 parameters"),
        ("train digits_ebm --model.image_size 50000", "at most 67,108,864 values"),
        ("train digits_ebm --model.blocks_per_stage 100000", "256"),
        ("train digits_ebm --monitor.samples 1000000000", "monitor.samples must be at most"),
        ("train digits_ebm --train.steps 10.000", "ambiguous"),
        ("train digits_ebm --data.source ~pics/cats", "no such file"),
        ("train digits_axial --model.width 1000000", "parameters"),
        ("train cubes_gqn --model.state_width 100000", "parameters"),
        ("train photo_inpaint --model.width 100000", "parameters"),
        ("train photo_inpaint --train.batch_size 2000000000", "train.batch_size"),
        ("bench digits_safe --model.hidden_sizes 1000000 1000000", "parameters"),
        (f"sample {EBM_RUN} -n 1000000000", "-n must be at most"),
        (f"sample {EBM_RUN} -n 0", "`count` must be from 1"),
    ],
    ids=lambda value: value[-30:],
)
def test_impossible_command_is_rejected_before_allocating(command, cause, capsys):
    tracemalloc.start()
    status = main(command.split())
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (status, peak_bytes < 2e8) == (1, True)
    assert cause in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", ["digits_ebm", "digits_axial"])
def test_sample_count_is_limited(name):
    with pytest.raises(ConfigError, match="from 1 to 1,000,000"):
        kzoo.recipes.get(name).override(REDUCED_MODELS[name]).build(compile=False).sample(10**9)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("cifar_ebm_small", {}),
        ("fashion_axial", {}),
        ("cubes_gqn_small", {}),
        ("photo_inpaint", {}),
        ("cifar_safe_small", {}),
        ("cifar_vgg_safe", {"model.width": 8}),
        ("digits_safe", {}),
    ],
)
def test_size_estimate_is_close(name, overrides):
    recipe = kzoo.recipes.get(name).override(overrides)
    expected = recipe.build(compile=False).parameter_count()
    assert recipe.model.estimate_parameter_count() == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize(
    "callback",
    [
        keras.callbacks.ReduceLROnPlateau(),
        keras.callbacks.LearningRateScheduler(float),
        keras.callbacks.EarlyStopping("val_score"),
        kzoo.callbacks.Checkpoint("saved"),
        print,
    ],
)
def test_unsupported_callback_is_rejected_before_training(callback):
    with pytest.raises(ConfigError, match=r"recipe cannot use|Cannot infer|Keras callbacks"):
        make_toy_recipe().fit("run", [callback])
    assert not Path("run").exists()


def test_closed_pipe_ends_without_a_traceback():
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "kzoo", "list"]
    result = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, text=True)
    os.close(write_end)
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_names_need_not_be_utf_8(capfd):
    name, rng = os.fsdecode(b"caf\xe9"), np.random.default_rng(0)
    for index in range(20):
        path = Path(name, name + "ab"[index % 2], f"{name}{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (8, 8), "uint8")).save(path)
    flags = ["--train.steps", "2", "--train.batch_size", "4", "--monitor.samples", "0"]
    directory = f"runs/{name}"
    assert main(["train", "digits_safe", "--out", directory, "--data.source", name, *flags]) == 0
    assert main(["train", directory, "--train.steps", "3"]) == 0
    assert main(["evaluate", directory, "--model.eval_sparsities", "0.5"]) == 0
    assert main(["export", directory, "--out", f"{name}.keras"]) == main(["runs"]) == 0
    assert kzoo.data.read_class_names(f"{name}.keras") == (f"{name}a", f"{name}b")
    assert "3/3" in capfd.readouterr().out


def test_new_field_with_a_default_preserves_the_directory_name():
    def get_directory(fields, **values):
        namespace = {"__annotations__": dict.fromkeys(fields, int), **fields}
        config = type("GrowingConfig", (ModelConfig,), namespace)
        return make_toy_recipe({"model": config(**values)}).default_directory()

    assert get_directory({"width": 8}) == get_directory({"width": 8, "depth": 2})
    assert get_directory({"width": 8}) != get_directory({"width": 8, "depth": 2}, depth=3)
    assert (
        make_toy_recipe({"data.bit_depth": 12}).default_directory()
        != make_toy_recipe().default_directory()
    )
