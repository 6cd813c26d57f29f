"""The target of the `kzoo.families` entry point `inpaint`."""

from kzoo.models.inpaint.cli import INPAINT_COMMAND
from kzoo.models.inpaint.config import ZoomToInpaintConfig
from kzoo.recipes import inpaint
from kzoo.registry import Family
from kzoo.training.recipe import list_recipe_functions

FAMILY = Family(
    name="inpaint",
    config=ZoomToInpaintConfig,
    model="kzoo.models:ZoomToInpaint",
    recipes=list_recipe_functions(inpaint),
    commands=[INPAINT_COMMAND],
)
