"""The target of the `kzoo.families` entry point `gqn`."""

from kzoo.models.gqn.cli import RENDER_COMMAND
from kzoo.models.gqn.config import GQNConfig
from kzoo.recipes import gqn
from kzoo.registry import Family
from kzoo.training.recipe import list_recipe_functions

FAMILY = Family(
    name="gqn",
    config=GQNConfig,
    model="kzoo.models:GQN",
    recipes=list_recipe_functions(gqn),
    commands=[RENDER_COMMAND],
)
