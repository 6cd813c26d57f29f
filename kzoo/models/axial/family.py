"""The target of the `kzoo.families` entry point `axial`."""

from kzoo.models.axial.cli import BITS_COMMAND
from kzoo.models.axial.config import AxialTransformerConfig
from kzoo.recipes import axial
from kzoo.registry import Family
from kzoo.training.recipe import list_recipe_functions

FAMILY = Family(
    name="axial",
    config=AxialTransformerConfig,
    model="kzoo.models:AxialTransformer",
    recipes=list_recipe_functions(axial),
    commands=[BITS_COMMAND],
)
