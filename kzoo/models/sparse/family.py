"""The target of the `kzoo.families` entry point `sparse`."""

from kzoo.models.sparse.config import SparseClassifierConfig
from kzoo.recipes import sparse
from kzoo.registry import Family
from kzoo.training.recipe import list_recipe_functions

FAMILY = Family(
    name="sparse",
    config=SparseClassifierConfig,
    model="kzoo.models:SparseClassifier",
    recipes=list_recipe_functions(sparse),
)
