"""The built-in recipes, which define all hyperparameter values, and recipe look-up."""

from kzoo.core.config import make_unknown_name_error
from kzoo.recipes.axial import *  # noqa: F403
from kzoo.recipes.ebm import *  # noqa: F403
from kzoo.recipes.gqn import *  # noqa: F403
from kzoo.recipes.inpaint import *  # noqa: F403
from kzoo.recipes.sparse import *  # noqa: F403
from kzoo.registry import get_recipe_functions
from kzoo.training.recipe import Recipe, name_recipe


def names() -> list[str]:
    """Returns the recipe names of all families, including installed plug-ins."""
    return list(get_recipe_functions())


def get(name: str) -> Recipe:
    """Returns the recipe called `name`, or raises `ConfigError`."""
    functions = get_recipe_functions()
    if name not in functions:
        raise make_unknown_name_error("recipe", name, functions)
    return name_recipe(functions[name])()
