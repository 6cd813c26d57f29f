"""Recipes and runs. This package imports no model family."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from kzoo.training import fit, naming, run

__all__ = ["fit", "naming", "run"]

# These modules operate on a `Recipe`, whose methods delegate to them.
__getattr__, _, _ = lazy_loader.attach(__name__, __all__)
