"""Recipes on the command line: found by name or path, and overridden by flags."""

import argparse
import os
from pathlib import Path

from kzoo import recipes
from kzoo.core.config import make_unknown_name_error
from kzoo.core.paths import expand_path
from kzoo.data.source_parser import BUILTIN_PREFIX, get_builtin_name
from kzoo.training.recipe import Recipe
from kzoo.training.recipe_file import read_recipe
from kzoo.training.run_directory import RunDirectory


def find_recipe(name: str, flags: list[str]) -> Recipe:
    """Returns the recipe in `name`, a name, file or run directory, overridden by `flags`."""
    path = expand_path(name)
    if directory := find_run_directory(name):
        recipe = _read_run_recipe(RunDirectory(directory))
    elif name not in recipes.names() and (path.exists() or path.suffix or os.sep in name):
        recipe = read_recipe(RunDirectory(path).recipe_file if path.is_dir() else path)
    else:
        recipe = recipes.get(name)
    return recipe.override(parse_overrides(recipe, flags))


def find_run_directory(name: str) -> Path | None:
    """Returns the run directory that `name` refers to, if it is not a recipe's name."""
    path = expand_path(name)
    is_run = RunDirectory(path).manifest_file.exists()
    return path if is_run and name not in recipes.names() else None


def _read_run_recipe(directory: RunDirectory) -> Recipe:
    path = directory.recipe_file
    recipe = read_recipe(path) if path.exists() else directory.read_manifest()["recipe"]
    if (name := get_builtin_name(recipe.data.source)) and Path(name).is_dir():
        return recipe.override({"data.source": BUILTIN_PREFIX + name})  # paths are stored absolute
    return recipe


def parse_overrides(recipe: Recipe, flags: list[str]) -> dict[str, object]:
    """Parses flags such as `--train.steps 1000` into the argument of `recipe.override`."""
    fields = recipe.flatten()
    parser = argparse.ArgumentParser(prog="kzoo", usage=argparse.SUPPRESS, allow_abbrev=False)
    for field in fields:
        spellings = dict.fromkeys([f"--{field}", f"--{field.replace('_', '-')}"])
        parser.add_argument(*spellings, dest=field, nargs="+", default=argparse.SUPPRESS)
    parsed, unknown = parser.parse_known_args(flags)
    if unknown:
        raise make_unknown_name_error("flag", unknown[0].split("=")[0], (f"--{x}" for x in fields))
    return {field: _parse_value(tokens, fields[field]) for field, tokens in vars(parsed).items()}


def _parse_value(tokens: list[str], current_value: object) -> object:
    """Returns a flag's tokens as a list, None or a string, for the config to convert."""
    if len(tokens) > 1 or isinstance(current_value, tuple):
        return tokens
    null_tokens = ["null"] if isinstance(current_value, str) else ["null", "none"]
    return None if tokens[0].lower() in null_tokens else tokens[0]
