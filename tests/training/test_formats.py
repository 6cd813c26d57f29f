"""Runs and models saved by released versions must load. Never regenerate these files."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import kzoo
from kzoo.io.checkpoints import FORMAT_VERSION
from kzoo.training.recipe_file import read_recipe
from tests import format_cases
from tests.toys import SLOW_IF_COMPILED, make_toy_recipe

pytestmark = pytest.mark.usefixtures("no_curves")

FORMATS = Path(__file__).parents[1] / "formats"
parametrize_formats = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


def compute_outputs(model):
    if hasattr(model, "sample"):
        return model.sample(1)
    if hasattr(model, "inpaint"):
        return model.inpaint(np.full((8, 8), 200, "uint8"), np.eye(8)).diagonal()
    if hasattr(model, "render"):
        pose = np.ones((1, 7))
        return model.render(model.encode(np.full((1, 4, 4, 3), 200), pose), pose)
    return 1000 * model.predict_on_batch(np.full((1, 4, 4, 1), 200.0))


@pytest.mark.parametrize(
    ("version", "family"),
    [
        *((1, family) for family in ("ebm", "axial", "sparse", "gqn")),
        pytest.param(1, "inpaint", marks=SLOW_IF_COMPILED),
        *(pytest.param(2, x, marks=pytest.mark.once) for x in ("ebm", "sparse", "gqn")),
    ],
)
def test_saved_run_reproduces_its_samples_and_losses(version, family):
    saved = FORMATS / str(version) / family
    expected = json.loads((saved / "expected.json").read_text())
    run = kzoo.load_run(shutil.copytree(saved / "run", "run"))
    assert run.history["loss"] == pytest.approx(expected["loss"][: run.step])
    exported = keras.saving.load_model(saved / "model.keras")
    np.testing.assert_equal(exported.get_weights()[0], run.model.get_weights()[0])
    np.testing.assert_allclose(compute_outputs(exported).ravel(), expected["sample"], atol=1)

    extended = run.recipe.override({"train.steps": len(expected["loss"])}).fit("run")
    assert extended.history["loss"] == pytest.approx(expected["loss"], abs=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "sparse_classifier",
        "sparse_wrapper",
        "perceptual_loss",
        pytest.param("ebm_attention_ema", marks=SLOW_IF_COMPILED),
        pytest.param("inpaint_optimizer_group", marks=SLOW_IF_COMPILED),
    ],
)
def test_compiled_model_loads_and_resumes(name, monkeypatch):
    monkeypatch.setattr("kzoo.losses.vgg.load_weights", lambda *args: format_cases.VGG_WEIGHTS)
    directory = FORMATS / "1" / "compiled"
    expected = json.loads((directory / "expected.json").read_text())[name]
    model = keras.saving.load_model(directory / f"{name}.keras")
    assert format_cases.summarize_variables(model) == pytest.approx(expected["variables"])
    losses = [format_cases.train_one_batch(model) for _ in expected["losses"]]
    assert losses == pytest.approx(expected["losses"], rel=1e-3, abs=1e-5)


@parametrize_formats
def test_checkpoint_callback_directory_resumes(version):
    directory = FORMATS / str(version) / "callback"
    actual = format_cases.fit_with_checkpoint(shutil.copytree(directory / "checkpoints", "copy"), 4)
    expected = json.loads((directory / "expected.json").read_text())
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.once
@parametrize_formats
def test_run_on_moved_directory_keeps_its_split(version):
    directory = FORMATS / str(version) / "directory"
    expected = json.loads((directory / "expected.json").read_text())
    run = kzoo.load_run(shutil.copytree(directory / "run", "run"))
    moved = {"data.source": FORMATS / "1" / "directory" / "images"}
    assert run.evaluate(moved)["loss"] == pytest.approx(expected["evaluation_loss"], abs=1e-5)
    extended = run.recipe.override(moved | {"train.steps": 4}).fit("run")
    assert extended.history["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    assert kzoo.load_run("run").class_names == ("cat", "dog")
    assert read_recipe(Path("run/recipe.yaml")) == extended.recipe


@pytest.mark.once
def test_format_1_run_does_not_guess_the_split_of_changed_data():
    directory = FORMATS / "1" / "directory"
    images = shutil.copytree(directory / "images", Path("images").absolute())
    manifest = Path(shutil.copytree(directory / "run", "run"), "run.json")
    manifest.write_text(manifest.read_text().replace('"/data/shapes"', json.dumps(str(images))))
    run = kzoo.load_run("run")
    shutil.copytree(images / "dog", "dogs/dog")
    assert run.evaluate({"data.source": "dogs"}).record["data"]["count"] < 4  # of 6
    (images / "cat" / "00.png").unlink()
    with pytest.raises(kzoo.KzooError, match="the data has changed"):
        run.evaluate()
    assert "val_loss" not in run.recipe.override({"train.steps": 3}).fit("run").history[3]


@pytest.mark.once
def test_default_directory_names_are_stable():
    expected = json.loads((FORMATS / "1" / "directory_names.json").read_text())
    make_toy_recipe().fit(Path("runs", expected["toy"]))  # a custom config
    assert make_toy_recipe().default_directory().name == expected["toy"]
    assert make_toy_recipe({"train.seed": 1}).default_directory().name != expected["toy"]
    for name, directory_name in expected["overridden"].items():
        recipe = kzoo.recipes.get(name).override({"data.source": "cubes"})
        assert recipe.override({"train.seed": 3}).default_directory().name == directory_name
        no_paths = {"model.start_from": []} if "inpaint" in name else {}
        renamed = recipe.override({"name": "mine"} | no_paths)
        assert renamed.default_directory().name == expected["renamed"][name]
