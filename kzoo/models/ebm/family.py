"""The target of the `kzoo.families` entry point `ebm`."""

from kzoo.models.ebm.config import RecoveryEBMConfig
from kzoo.recipes import ebm
from kzoo.registry import Family
from kzoo.training.recipe import list_recipe_functions

FAMILY = Family(
    name="ebm",
    config=RecoveryEBMConfig,
    model="kzoo.models:RecoveryEBM",
    recipes=list_recipe_functions(ebm),
)
