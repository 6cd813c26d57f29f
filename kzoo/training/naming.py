"""The default directory of a run."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kzoo.core.config import Config
from kzoo.core.errors import RunError
from kzoo.data.dataset import compute_digest
from kzoo.registry import get_recipe_functions
from kzoo.training.recipe import Recipe
from kzoo.training.run_directory import RunDirectory

_ROOT = Path("runs")
_FIELDS_AFTER_FORMAT_1 = {"data.bit_depth"}
"""Built-in fields that, like a custom config's, are hashed only if they are not the default."""


def get_default_directory(recipe: Recipe) -> Path:
    """Returns a directory that is unique to the training fields of `recipe`."""
    recipe = recipe.resolved()
    if function := get_recipe_functions().get(recipe.name):
        return _name_by_overrides(recipe, function().override({"name": recipe.name}))
    values, omitted = recipe.get_training_fields(), set(_list_omitted_fields(recipe))
    hashed = {field: value for field, value in values.items() if field not in omitted}
    directory = _ROOT / f"{recipe.name}-{_hash_values(hashed)}"
    differences = _compare_with_run(directory, recipe)
    if differences is not None and differences <= {"train.steps", "data.source"}:
        return directory
    # The run may have been named by an earlier kzoo, or before a default value changed.
    for other in sorted(_ROOT.glob(f"{recipe.name}-{'[0-9a-f]' * 6}")):
        if _compare_with_run(other, recipe) == set():
            return other
    return directory if differences is None else _ROOT / f"{recipe.name}-{_hash_values(values)}"


def _name_by_overrides(recipe: Recipe, registered: Recipe) -> Path:
    model_fields = registered.model.resolved().flatten()
    unchanged = {f"model.{field}": value for field, value in model_fields.items()}
    overrides = {
        field: new
        for field, (new, _) in recipe.differences(registered).items()
        if (field, new) not in unchanged.items()
    }
    if not overrides:
        return _ROOT / recipe.name
    labels = [f"{field.split('.')[-1]}={Path(str(new)).name}" for field, new in overrides.items()]
    readable = re.sub(r"[^\w.=-]+", "_", "-".join(labels), flags=re.ASCII)[:60]
    return _ROOT / f"{recipe.name}-{readable}-{_hash_values(overrides)}"


def _hash_values(values: dict[str, Any]) -> str:
    return compute_digest([repr(values).encode()])[:6]


def _compare_with_run(directory: Path, recipe: Recipe) -> set[str] | None:
    """Returns the fields in which the run in `directory` differs, or None if there is no run."""
    try:
        return set(RunDirectory(directory).read_manifest()["recipe"].differences(recipe))
    except RunError:
        return None


def _list_omitted_fields(config: Config, prefix: str = "") -> Iterator[str]:
    """Yields the dotted names of the fields that the directory's hash excludes."""
    for field in dataclasses.fields(config):
        value, path = getattr(config, field.name), prefix + field.name
        if isinstance(value, Config):
            yield from _list_omitted_fields(value, f"{path}.")
            continue
        is_builtin = any(
            cls.__module__.startswith("kzoo.") and field.name in cls.__dataclass_fields__
            for cls in type(config).__mro__
            if issubclass(cls, Config) and cls is not Config
        )
        default = field.default_factory() if callable(field.default_factory) else field.default
        if (not is_builtin or path in _FIELDS_AFTER_FORMAT_1) and value == default:
            yield path
