"""The package's import rules."""

import ast
import re
from pathlib import Path

import pytest

import kzoo

pytestmark = pytest.mark.once

PACKAGE = Path(kzoo.__file__).parent
LAYERS = [
    *("core", "io", "ops", "layers", "losses", "data", "visualization", "metrics", "pruning"),
    *("callbacks", "models", "training", "recipes", "cli"),
]
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text("utf-8"))
    )
    for path in PACKAGE.rglob("*.py")
}


def list_imports(module):
    """Yields the dotted name of each import, including those in functions."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def list_imported_modules(module):
    names = (name if name in TREES else name.rpartition(".")[0] for name in list_imports(module))
    return {name for name in names if name in TREES and name != module}


def find_importers(pattern):
    return {x for x in TREES if any(re.match(pattern, name) for name in list_imports(x))}


def test_modules_import_only_from_lower_layers():
    def get_layer(module):
        if re.fullmatch(r"kzoo\.models\.\w+\.(cli|family)", module):  # reached by entry points
            return LAYERS.index("cli")
        name = [*module.split("."), None][1]
        return LAYERS.index(name) if name in LAYERS else None

    for module in TREES:
        for imported in list_imported_modules(module):
            if None not in (get_layer(module), get_layer(imported)):
                assert get_layer(imported) <= get_layer(module), (module, imported)


def test_training_imports_no_family():
    assert not [x for x in find_importers(r"kzoo\.models") if x.startswith("kzoo.training")]


def test_families_do_not_import_each_other():
    families = [path.parent.name for path in PACKAGE.glob("models/*/__init__.py")]
    assert len(families) >= 5
    for family in families:
        importers = find_importers(rf"kzoo\.models\.{family}\.")
        packages = {x.split(".")[2] for x in importers if x.startswith("kzoo.models.")}
        assert packages & set(families) == {family}


def test_only_the_backend_package_imports_a_framework():
    importers = find_importers(r"(jax|tensorflow|torch)\b")
    assert {".".join(module.split(".")[:3]) for module in importers} == {"kzoo.core.backend"}


def test_one_module_imports_private_keras_code():
    assert find_importers(r"keras\.src\b") == {"kzoo.core.keras_internals"}


def test_no_two_modules_import_each_other():
    graph = {module: list_imported_modules(module) for module in TREES}
    assert not {(a, b) for a in graph for b in graph[a] if a < b and a in graph[b]}
