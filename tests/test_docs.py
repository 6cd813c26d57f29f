"""The docs' examples run, their commands parse, and so do the reproduction scripts."""

import dataclasses
import pydoc
import re
import runpy
import shlex
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from PIL import Image
from ruamel.yaml import YAML

import kzoo
from kzoo.cli.fields import find_recipe
from kzoo.cli.parser import make_parser
from kzoo.metrics import networks
from tests import generated_docs
from tests.test_contract import REDUCED_MODELS, SHORT_RUN
from tests.toys import build_feature_model

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("no_curves")]

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.S)


def run_examples(page, **names):
    names |= {"__name__": "example"}
    for code in find_code_blocks(page, "python"):
        exec(code, names)
    return names


@pytest.fixture
def docs_environment(monkeypatch):
    """Provides the directories that the pages name, short runs, and a substitute for Inception."""
    images = np.random.default_rng(0).integers(0, 256, (9, 8, 8, 3), "uint8")
    for directory in ("my_photos", "real"):
        Path(directory).mkdir()
        for index, image in enumerate(images):
            Image.fromarray(image).save(f"{directory}/{index}.png")
    fit, overrides = (
        kzoo.Recipe.fit,
        SHORT_RUN | REDUCED_MODELS["digits_ebm"] | {"model.sampling_steps": 1},
    )
    monkeypatch.setattr(
        kzoo.Recipe, "fit", lambda self, *args: fit(self.override(overrides), *args)
    )
    monkeypatch.setattr(networks.PretrainedWeights, "fetch", lambda *args: None)
    features = networks.KerasFeatures(build_feature_model((8, 8, 3)))
    monkeypatch.setattr(networks, "_Inception", lambda *args: features)
    return images


def test_example_family_learns():
    loss = run_examples("core.md")["run"].history["loss"]
    assert loss[-10:].mean() < loss[:10].mean() / 2


def test_family_examples():
    assert run_examples("ebm.md")["samples"].shape == (4, 6, 10, 3)
    axial = run_examples("axial.md")
    assert (axial["completed"][:, :4] == axial["images"][:, :4]).all()
    assert axial["bits_map"].mean((1, 2, 3)) == pytest.approx(axial["bits"])
    assert run_examples("gqn.md")["std"].shape == (2, 16, 16, 3)
    assert run_examples("inpaint.md")["result"].shape == (300, 500, 3)
    assert run_examples("pruning.md")["table"][-1]["sparsity"] == 0.9


def test_guide_examples(docs_environment):
    for page in ("README.md", "index.md"):
        assert run_examples(page)["images"].shape == (64, 32, 32, 3)
    kzoo.recipes.digits_ebm().fit("runs/digits_ebm")
    assert run_examples("runs.md", kzoo=kzoo)["run"].step == 6
    assert run_examples("scores.md", kzoo=kzoo, samples=docs_environment)["scores"].record
    assert run_examples("devices.md", images=docs_environment[:8, ..., :1])["model"].step == 1

    generator = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(192, "tanh"), keras.layers.Reshape((8, 8, 3))]
    )
    generator.compile("sgd", "mse")
    generator.fit(np.zeros((1, 64)), np.zeros((1, 8, 8, 3)), verbose=0)
    variables = {"generator": generator, "gan": generator, "noise": np.ones((9, 64))}
    names = run_examples(
        "callbacks.md", **variables, data=[variables["noise"], docs_environment / 255]
    )
    assert names["model"].history.epoch == [0, 1, 2, 3, 4]
    assert "kid_tiny_2k" in names["fid"].scores


def find_commands(page):
    """Returns the arguments of each `kzoo` command in the shell blocks of `page`."""
    lines = "".join(find_code_blocks(page, "sh")).splitlines()
    matches = (re.search(r"\bkzoo (\w.*?)( >.*|$)", line.partition("#")[0]) for line in lines)
    return [match[1].strip() for match in matches if match]


def test_commands_are_found():
    assert {command.split()[0] for command in find_commands("index.md")} >= {"train", "sample"}


@pytest.mark.parametrize("command", sorted({x for page in PAGES for x in find_commands(page)}))
def test_command_parses(command):
    args, flags = make_parser().parse_known_args(shlex.split(command))
    assert args.takes_fields or not flags
    if getattr(args, "recipe", None) in kzoo.recipes.names():
        find_recipe(args.recipe, flags)


def test_api_page_lists_the_members_of_every_class():
    page = PAGES["api.md"].read_text("utf-8")
    for name, options in re.findall(r"::: (\S+)\n((?:    .*\n)*)", page):
        if not isinstance(target := pydoc.locate(name), type):
            assert target is not None, name
            continue
        listed = YAML(typ="safe").load(options)["options"]["members"] or []
        fields = getattr(target, "__dataclass_fields__", {})
        assert all(hasattr(target, x) or x in fields for x in listed), name
        if name.endswith(("Config", "Data", "Optimizer", "Train", "Monitor")):
            own_fields = {x.name for x in dataclasses.fields(target)} & set(target.__annotations__)
            assert own_fields <= set(listed), name


def test_generated_pages_are_current():
    assert {
        path: path.read_text("utf-8") for path in generated_docs.pages()
    } == generated_docs.pages()


def test_paper_scripts_cover_their_recipes_with_valid_overrides(monkeypatch):
    fitted = set()

    def fit(recipe):
        fitted.add(recipe.name)
        return mock.Mock(evaluate=lambda changes={}: recipe.override(changes).name)

    monkeypatch.setattr(kzoo.Recipe, "fit", fit)
    monkeypatch.setattr("sys.argv", ["script", "one", "another"])
    for script in ROOT.glob("recipes/paper_*.py"):
        runpy.run_path(script)
    long_recipes = {
        name for name in kzoo.recipes.names() if kzoo.recipes.get(name).train.steps > 50_000
    }
    assert long_recipes - fitted == {"div2k_inpaint"}  # which chains five that are fitted
