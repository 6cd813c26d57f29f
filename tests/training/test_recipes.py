"""Recipe overrides, default directory names and YAML files."""

import dataclasses
from pathlib import Path

import pytest

import kzoo
from kzoo.core.errors import ConfigError
from kzoo.training.recipe_file import format_recipe, read_recipe

pytestmark = pytest.mark.once

RECIPE = kzoo.recipes.cifar_ebm()


def test_override_returns_a_validated_copy():
    changed = RECIPE.override({"train.steps": 1e3, "model.image_size": [24, 40]})
    assert (changed.train.steps, changed.model.image_shape) == (1000, (24, 40, 3))
    assert kzoo.recipes.cifar_ebm() == RECIPE != changed
    with pytest.raises(dataclasses.FrozenInstanceError):
        changed.train.steps = 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.step": 5}, "Did you mean 'train.steps'"),
        ({"batch_size": 5}, "Did you mean 'train.batch_size'"),
        ({"train.learning_rate": 5}, "Did you mean 'optimizer.learning_rate'"),
        ({"train.steps": 0}, "`train.steps` must be greater .* Received: train.steps=0"),
        ({"train.steps": 2.5}, "train.steps=2.5"),
        ({"train.steps": True}, "train.steps=True"),
        ({"optimizer.learning_rate": float("nan")}, "optimizer.learning_rate=nan"),
        ({"model.activation": "gelu"}, "'leaky_relu' or 'swish'"),
        ({"model.width": 40, "model.normalization": "group"}, r"model\.width(=| is )40"),
        ({"model.image_size": 8, "model.attention": True}, "no stage is 16"),
        ({"train": {"steps": 5}}, "name `train.FIELD`"),
        ({"name": "../up"}, "name='../up'"),
    ],
)
def test_override_rejects_invalid_values(overrides, message):
    with pytest.raises(ConfigError, match=message):
        RECIPE.override(overrides)


def test_default_directory_depends_on_training_fields():
    def get_directory(overrides):
        return RECIPE.override(overrides).default_directory()

    assert get_directory({"monitor.samples": 0, "train.devices": 1}) == Path("runs/cifar_ebm")
    assert get_directory({"train.seed": 2}).name.startswith("cifar_ebm-seed=2-")
    assert get_directory({"data.source": "cats/"}) == get_directory(
        {"data.source": Path("cats").absolute()}
    )
    assert get_directory({"data.source": "a/cats"}) != get_directory({"data.source": "b/cats"})
    assert get_directory({"data.source": "../$(x) ;\n" * 40}).parent == Path("runs")


@pytest.mark.parametrize("name", kzoo.recipes.names())
@pytest.mark.parametrize("source", ["C:\\Fotos #1: café", "null", "1e3"])
def test_recipe_file_round_trip(name, source):
    recipe = kzoo.recipes.get(name).override({"data.source": source})
    Path("recipe.yaml").write_text(format_recipe(recipe), "utf-8")
    assert read_recipe(Path("recipe.yaml")) == recipe


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("# comment\n\n" + text.replace("\n", "  # why\n")).strip().encode(),
        lambda text: text.replace("0.0001", "1e-4").replace("240000", "240_000").encode(),
        lambda text: (
            text.replace("true", "Yes").replace("false", "off").replace(": null", ":").encode()
        ),
        lambda text: text.replace("  seed: 0\n", "").replace("256", '"256"').encode(),
    ],
)
def test_encoding_and_formatting_variants_give_equal_recipe(encode):
    Path("recipe.yaml").write_bytes(encode(format_recipe(RECIPE)))
    assert read_recipe(Path("recipe.yaml")) == RECIPE


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("  seed", "\tseed", "indent with spaces"),
        ("  seed: 0", "  steps: 5", "duplicate key"),
        ("  seed", "  sead", "Did you mean 'train.seed'"),
        ("  steps: 240000\n", "", "`train.steps` is missing"),
        ("0.0001", "0,0001", "learning_rate='0,0001'"),
        ("RecoveryEBMConfig", "os.system", "Unknown model type"),
        ("cifar10", "!!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_invalid_recipe_file_reports_the_cause(old, new, cause):
    Path("recipe.yaml").write_text(format_recipe(RECIPE).replace(old, new))
    with pytest.raises(ConfigError, match=f"(?s)recipe.yaml.*{cause}"):
        read_recipe(Path("recipe.yaml"))
