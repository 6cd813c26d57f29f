"""kzoo: research models in Keras 3, for jax, tensorflow and torch.

Keras is imported on first use of a model, not by `import kzoo`.
"""

from typing import TYPE_CHECKING

import lazy_loader

from kzoo import data, models, pruning, recipes, registry
from kzoo.core.console import configure_logger
from kzoo.core.errors import KzooError
from kzoo.core.startup import choose_backend
from kzoo.training.recipe import Recipe
from kzoo.training.run import Run, load_run

if TYPE_CHECKING:
    from kzoo import callbacks, losses, metrics

__all__ = [
    "KzooError",
    "Recipe",
    "Run",
    "callbacks",
    "data",
    "load_run",
    "losses",
    "metrics",
    "models",
    "pruning",
    "recipes",
    "registry",
]

choose_backend()
configure_logger()
__getattr__, _, _ = lazy_loader.attach(__name__, ["callbacks", "losses", "metrics"])
