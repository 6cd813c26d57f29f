"""The recipe: a frozen description of everything that determines a run."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

from kzoo import training
from kzoo.core.config import Config, ModelConfig
from kzoo.core.errors import ConfigError
from kzoo.core.paths import expand_path
from kzoo.core.startup import require_backend
from kzoo.data import Data
from kzoo.data.source_parser import get_builtin_name, validate_unambiguous
from kzoo.training.config import Monitor, Optimizer, Train

if TYPE_CHECKING:
    from kzoo.core.model import Model

_RESUME_MUTABLE_FIELDS = re.compile(
    r"monitor\..*|train\.(\w*checkpoint\w*|devices|micro_batch_size)|smaller|data\.skip_damaged"
)
"""Matches the fields that do not affect the trained weights."""


class Recipe(Config):
    """A model config with its data and training settings. Constructing one loads nothing."""

    name: str
    """The prefix of the default run directory's name."""
    smaller: str | None = None
    """The name of the recipe to suggest if training is estimated to take over a day."""
    model: ModelConfig
    data: Data
    optimizer: Optimizer
    train: Train
    monitor: Monitor

    def check(self) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,59}", self.name):
            raise ConfigError(
                "`name` names a directory, so it must be 1 to 60 letters, digits and underscores, "
                f"with dots and hyphens between them. Received: name={self.name!r}."
            )

    def fit(
        self, directory: str | os.PathLike[str] | None = None, callbacks: Sequence[Any] = ()
    ) -> "training.run.Run":
        """Trains the recipe in a run directory, or resumes the run that is there.

        Args:
            directory: The run directory. Defaults to `default_directory()`, in `runs/`.
            callbacks: Keras callbacks. Their epoch is `monitor.every_steps` steps.

        Raises:
            RunError: `directory` contains another recipe's run or other files, or is in use.
            DataError: The data cannot be used.
            DivergedError: Training diverged. The last valid checkpoint is retained.
        """
        stages = self.model.stage_changes(self.data.source, self.optimizer.learning_rate)
        for _, overrides in stages.values():
            validate_unambiguous(overrides.get("data.source", self.data.source))
        ModelConfig.named(type(self.model).__name__)  # a duplicate name could not be loaded again
        require_backend()
        path = self.default_directory() if directory is None else expand_path(directory)
        return training.fit.fit(self.resolved(), path, callbacks)

    def build(self, compile: bool = True) -> "Model":
        """Builds the untrained model with its EMA and, if `compile` is true, its optimizer."""
        dtype = "float32" if self.train.precision == "float32" else f"mixed_{self.train.precision}"
        model = self.model.for_steps(self.train.steps).build(
            seed=self.train.seed, ema_decay=self.optimizer.ema_decay, dtype=dtype
        )
        if compile:
            optimizer = self.optimizer.build(self.train.steps)
            model.compile(optimizer, micro_batch_size=self.train.micro_batch_size)
        return model

    def resolved(self) -> Self:
        """Returns an equivalent recipe in which every path is absolute."""
        source = self.data.path or get_builtin_name(self.data.source)
        overrides: dict[str, Any] = {"data.source": source} if source else {}
        if (network := expand_path(self.monitor.fid_network)).suffix:
            overrides["monitor.fid_network"] = str(network.absolute())
        return self.override(overrides | {"model": self.model.resolved()})

    def differences(self, other: "Recipe") -> dict[str, tuple[Any, Any]]:
        """Maps each training field that differs to its values in `self` and in `other`."""
        model_types = type(self.model).__name__, type(other.model).__name__
        if model_types[0] != model_types[1]:
            return {"model": model_types}
        values, other_values = self.get_training_fields(), other.get_training_fields()
        pairs = {x: (values.get(x), other_values.get(x)) for x in values | other_values}
        return {field: pair for field, pair in pairs.items() if str(pair[0]) != str(pair[1])}

    def get_training_fields(self) -> dict[str, Any]:
        """Returns the values of the fields that affect the trained weights, by dotted name."""
        excluded = [f"model.{name}" for name in self.model.get_resume_mutable_fields()]
        excluded += filter(_RESUME_MUTABLE_FIELDS.fullmatch, self.flatten())
        return {field: value for field, value in self.flatten().items() if field not in excluded}

    def default_directory(self) -> Path:
        """Returns a path in `runs/`, named after the recipe and its overridden training fields."""
        return training.naming.get_default_directory(self)


def name_recipe(function: Callable[[], Recipe]) -> Callable[[], Recipe]:
    """Decorates a recipe function so that the recipe's `name` is the function's name."""

    @functools.wraps(function)
    def make_named_recipe() -> Recipe:
        return function().override({"name": function.__name__})

    return make_named_recipe


def list_recipe_functions(module: ModuleType) -> list[Callable[[], Recipe]]:
    """Returns the public functions that `module` defines, in source order."""
    return [
        value
        for name, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == module.__name__ and name[0] != "_"
    ]
