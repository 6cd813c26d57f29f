"""Families outside kzoo: installed packages, `--import`, notebooks and duplicate names."""

import dataclasses
import importlib
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import keras
import pytest
from PIL import Image

import kzoo
from kzoo import registry
from kzoo.cli import main
from kzoo.core.config import Config, ModelConfig, serialize_config
from kzoo.core.errors import ConfigError
from kzoo.training.recipe_file import deserialize_recipe
from tests.toys import ToyConfig, make_toy_recipe, run_python

pytestmark = pytest.mark.once

PLUGIN = Path(__file__).parent / "plugin" / "kzoo_prototypes"
ENTRY_POINT = "prototypes = kzoo_prototypes:FAMILY"


@pytest.fixture(autouse=True)
def _isolate_registry(monkeypatch):
    registry.get_families()
    for name in ("_families", "_families_by_config"):
        monkeypatch.setattr(registry, name, dict(getattr(registry, name)))
    monkeypatch.setattr(sys, "path", list(sys.path))


def install_plugin(monkeypatch, *entry_points):
    """Installs the plug-in for child processes, with the files that pip would write."""
    site = Path("site").absolute()
    shutil.copytree(PLUGIN, site / PLUGIN.name)
    metadata = site / "kzoo_prototypes-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: kzoo-prototypes\nVersion: 1.0\n"
    )
    (metadata / "entry_points.txt").write_text("\n".join(["[kzoo.families]", *entry_points]))
    monkeypatch.setenv("PYTHONPATH", str(Path(kzoo.__file__).parents[1]))
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


def run_commands(*commands, expected_status=0):
    """Runs commands in one new process whose `sys.path` lacks the working directory."""
    hidden = "sys.modules['tensorflow'] = None"  # its import takes seconds
    code = f"import os, sys\nif os.environ['KERAS_BACKEND'] != 'tensorflow': {hidden}\n"
    code += "from kzoo.cli import main; sys.exit(max(main(x.split()) for x in sys.argv[1:]))"
    arguments = [sys.executable, "-P", "-c", code, *commands]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == expected_status, result.stderr
    return result


def make_family(**fields):
    defaults = {"name": "toy", "config": ToyConfig, "model": "tests.toys:Toy"}
    return registry.Family(**defaults | fields)


def test_installed_family_works_with_every_command(monkeypatch):
    install_plugin(monkeypatch, ENTRY_POINT)
    run = "runs/digits_prototypes"
    listing = run_python(
        "import sys, kzoo.cli; kzoo.cli.main(['list']); assert 'keras' not in sys.modules"
    )
    assert "One mean image per digit." in listing
    assert "digits_ebm" in listing

    run_commands("train digits_prototypes")
    assert list(Path(run, "pictures").glob("samples-*.png"))
    assert "kzoo_prototypes" not in Path(run, "run.json").read_text()
    assert "30/30" in run_commands("runs").stdout

    commands = f"classes {run}", f"evaluate {run} --json", f"sample {run} -n 4", f"export {run}"
    lines = run_commands(*commands, "bench digits_prototypes --json").stdout.splitlines()
    assert lines[0] == "10"
    report, timing = (json.loads(line) for line in lines if line.startswith("{"))
    assert report["scores"]["loss"] < 0.4
    assert timing["seconds"] > 0
    assert Image.open("samples.png").size == (2 * 66 + 2, 2 * 66 + 2)
    monkeypatch.syspath_prepend("site")
    importlib.import_module("kzoo_prototypes.model")
    assert keras.saving.load_model("model.keras").step == 30


def test_import_option_registers_a_local_family(monkeypatch):
    shutil.copytree(PLUGIN, PLUGIN.name)
    monkeypatch.setenv("PYTHONPATH", str(Path(kzoo.__file__).parents[1]))
    assert "digits_prototypes" in run_commands("--import kzoo_prototypes list").stdout
    run_commands("train digits_prototypes --train.steps 2 --import kzoo_prototypes --out runs/a")
    assert "2/2" in run_commands("runs --import kzoo_prototypes").stdout
    assert "--import MODULE" in run_commands("runs").stdout
    assert "Unknown model type" in run_commands("sample runs/a", expected_status=1).stderr


@pytest.mark.parametrize("name", ["no_such_module", "no_such.module", "family.py", ".family", ""])
def test_import_option_rejects_invalid_module(name, capsys):
    assert main(["list", "--import", name]) == 1
    assert "`--import` must name a module" in capsys.readouterr().err


def test_broken_plugin_is_skipped_with_a_warning(monkeypatch):
    install_plugin(monkeypatch, "broken = no_such_module:FAMILY", ENTRY_POINT)
    result = run_commands("list --import kzoo_prototypes")  # installed and imported: no duplicate
    assert "digits_prototypes" in result.stdout
    assert result.stderr.count("Skipping the family 'broken'") == 1


def test_installed_duplicate_is_an_error(monkeypatch):
    install_plugin(monkeypatch, "gqn = duplicate:FAMILY")
    Path("site/duplicate.py").write_text(
        "import dataclasses, kzoo_prototypes\n"
        "FAMILY = dataclasses.replace(kzoo_prototypes.FAMILY, name='gqn')"
    )
    assert "Duplicate family name 'gqn'" in run_commands("list", expected_status=1).stderr


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "gqn"}, "family name 'gqn'"),
        ({"name": "gqn", "config": kzoo.models.GQNConfig}, "family name 'gqn'"),
        ({"config": kzoo.models.GQNConfig}, "config class name 'GQNConfig'"),
        ({"recipes": [kzoo.recipes.digits_ebm]}, "recipe name 'digits_ebm'"),
        ({"commands": [registry.Command(name="bits", action=print)]}, "command name 'bits'"),
    ],
)
def test_duplicate_name_is_rejected(fields, message):
    expected = registry.get_families()
    with pytest.raises(ConfigError, match=f"Duplicate {message}"):
        registry.register_family(make_family(**fields))
    assert registry.get_families() == expected


def test_builtin_command_cannot_be_redefined(capsys):
    registry.register_family(make_family(commands=[registry.Command(name="train", action=print)]))
    assert main(["list"]) == 1
    assert "Duplicate command name 'train'" in capsys.readouterr().err


def test_duplicate_config_name_is_rejected_before_training():
    configs = [type("SameNameConfig", (ModelConfig,), {"__module__": x}) for x in ("a", "b")]
    with pytest.raises(ConfigError, match=r"a\.SameNameConfig and b\.SameNameConfig"):
        make_toy_recipe({"model": configs[1]()}).fit("run")
    assert not Path("run").exists()


@pytest.mark.usefixtures("no_curves")
@pytest.mark.parametrize("has_record", [False, True])
def test_notebook_cell_can_run_twice(has_record):
    def run_cell():
        class CellConfig(ToyConfig):
            build = ModelConfig.build if has_record else ToyConfig.build

        if has_record:
            registry.register_family(make_family(config=CellConfig))
        return CellConfig

    recipe = make_toy_recipe({"model": run_cell()(), "train.steps": 2})
    recipe.fit("run")
    redefined = run_cell()
    assert type(kzoo.load_run("run").recipe.model) is redefined
    assert recipe.override({"train.steps": 3}).fit("run").step == 3


def test_build_without_a_family_names_the_fix():
    with pytest.raises(ConfigError, match="register_family"):
        ModelConfig().build()


def test_nested_config_and_path_are_serializable():
    class EncoderConfig(Config):
        widths: tuple[int, ...]
        weights_file: Path

    class NestedConfig(ModelConfig):
        encoder: EncoderConfig

    model = NestedConfig(encoder=EncoderConfig(widths=(1, 2), weights_file=Path("a.h5")))
    recipe = dataclasses.replace(kzoo.recipes.digits_ebm(), model=model)
    assert deserialize_recipe(json.loads(json.dumps(serialize_config(recipe)))) == recipe


def test_every_builtin_family_has_an_entry_point():
    package = Path(kzoo.__file__).parent
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    names = [path.parent.name for path in package.glob("models/*/config.py")]
    expected = {name: f"kzoo.models.{name}.family:FAMILY" for name in names}
    assert project["entry-points"][registry.ENTRY_POINT_GROUP] == expected


def test_uninstalled_source_tree_finds_builtin_families():
    code = "import importlib.metadata, kzoo; importlib.metadata.entry_points = lambda group: []\n"
    assert "cifar_ebm" in run_python(code + "print(kzoo.recipes.names())")
