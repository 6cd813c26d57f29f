"""The model families: built in, installed by other packages, or registered by the program."""

import argparse
import dataclasses
import functools
import importlib
import logging
import pkgutil
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from kzoo.core.errors import ConfigError
from kzoo.core.startup import require_backend

ENTRY_POINT_GROUP = "kzoo.families"

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Command:
    """A subcommand of `kzoo`."""

    name: str
    """The word after `kzoo`."""
    action: Callable[[argparse.Namespace], None]
    """Runs the command on the parsed arguments. Its docstring is the help text."""
    add_arguments: Callable[[argparse.ArgumentParser], None] | None = None
    """Adds the command's arguments to its parser."""
    field_examples: str | None = None
    """Example flags, if the command accepts recipe fields. `action` gets those as `args.flags`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A model family: its config, model, recipes and commands."""

    name: str
    """Identifies the family among all registered families."""
    config: type
    """The `ModelConfig` subclass. Runs and recipe files store its class name."""
    model: type | str
    """The `Model` subclass, or `"module:Class"` to import it, and Keras, on first use."""
    recipes: Sequence[Callable[[], Any]] = ()
    """Functions that return a `Recipe`. `kzoo list` shows their names and docstrings."""
    commands: Sequence[Command] = ()
    """The subcommands that the family adds to `kzoo`."""

    def load_model_class(self) -> type:
        """Returns the `Model` subclass, importing it if `model` is a string."""
        require_backend()
        return pkgutil.resolve_name(self.model) if isinstance(self.model, str) else self.model


_families: dict[str, Family] = {}
_families_by_config: dict[type, Family] = {}  # retains replaced records, for existing objects
_installed_names: set[str] = set()


def register_family(family: Family) -> None:
    """Registers a family that has no `kzoo.families` entry point.

    Registering the same family name and config again, as a notebook cell does when it is run
    twice, replaces the earlier record.

    Raises:
        ConfigError: Another family has the same name, config class name, recipe or command.
    """
    if not isinstance(family, Family):
        raise TypeError(f"`family` must be a kzoo.registry.Family. Received: family={family!r}.")
    previous = _families.get(family.name)
    replaced = previous if previous and _is_redefinition(family, previous) else None
    validate_unique_names([*(x for x in _families.values() if x is not replaced), family])
    _families[family.name] = _families_by_config[family.config] = family


def import_families(module_name: str) -> None:
    """Imports a module, and registers every `Family` among its attributes."""
    for value in list(vars(importlib.import_module(module_name)).values()):
        if isinstance(value, Family):
            register_family(value)


def get_families() -> list[Family]:
    """Returns all families, sorted by name. The first call loads the entry points."""
    _load_entry_points()
    return [_families[name] for name in sorted(_families)]


def find_family(config_class: type) -> Family:
    """Returns the family of `config_class` or of its nearest registered base class."""
    _load_entry_points()
    for cls in config_class.__mro__:
        if cls in _families_by_config:
            return _families_by_config[cls]
    raise ConfigError(
        f"{config_class.__name__} belongs to no family. Pass its `Family` to "
        "`kzoo.registry.register_family`, or override `build`."
    )


def get_recipe_functions() -> dict[str, Callable[[], Any]]:
    """Returns the recipe functions of all families, by name."""
    return {function.__name__: function for x in get_families() for function in x.recipes}


def validate_unique_names(families: Iterable[Family]) -> None:
    """Raises `ConfigError` if a family, config, recipe or command name occurs twice."""
    owners: dict[tuple[str, str], Family] = {}
    for family in families:
        keys = [("family", family.name), ("config class", family.config.__name__)]
        keys += [("recipe", function.__name__) for function in family.recipes]
        keys += [("command", command.name) for command in family.commands]
        for category, name in keys:
            if other := owners.get((category, name)):
                raise ConfigError(
                    f"Duplicate {category} name {name!r}, in the families of "
                    f"{get_import_path(other.config)} and {get_import_path(family.config)}. "
                    "Rename one, or uninstall its package."
                )
            owners[category, name] = family


def get_import_path(cls: type) -> str:
    """Returns `module.Class`, which identifies a class across redefinitions."""
    return f"{cls.__module__}.{cls.__qualname__}"


def _is_redefinition(family: Family, previous: Family) -> bool:
    if family.config is previous.config:
        return family is previous or family.name not in _installed_names
    return get_import_path(family.config) == get_import_path(previous.config)


@functools.cache
def _get_pending_entry_points() -> list[metadata.EntryPoint]:
    """Returns the list of entry points not loaded yet, which `_load_entry_points` consumes."""
    entry_points = list(metadata.entry_points(group=ENTRY_POINT_GROUP))
    if not any(x.value.startswith("kzoo.") for x in entry_points):  # an uninstalled source tree
        for path in Path(__file__).parent.glob("models/*/family.py"):
            name = path.parent.name
            value = f"kzoo.models.{name}.family:FAMILY"
            entry_points.append(metadata.EntryPoint(name, value, ENTRY_POINT_GROUP))
    return entry_points


def _load_entry_points() -> None:
    """Registers the installed families. One that fails to import is skipped with a warning."""
    pending = _get_pending_entry_points()
    for entry_point in list(pending):
        module = sys.modules.get(entry_point.module)
        # A plug-in may use the registry while it is imported, before it has defined its record.
        is_importing = module is not None and not hasattr(module, entry_point.attr or "__name__")
        if is_importing or entry_point not in pending:
            continue
        try:
            family = entry_point.load()
            if not isinstance(family, Family):
                raise TypeError(f"Expected a kzoo.registry.Family. Received: {family!r}.")
        except Exception as error:
            name, value = entry_point.name, entry_point.value
            logger.warning(f"Skipping the family {name!r}: loading {value} raised {error!r}")
        else:
            register_family(family)  # a duplicate stays pending, so every look-up reports it
            _installed_names.add(family.name)
        if entry_point in pending:
            pending.remove(entry_point)
