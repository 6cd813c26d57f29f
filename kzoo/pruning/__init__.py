"""Pruning of any Keras network, used by `kzoo.models.Sparse` and `kzoo.callbacks.Pruning`."""

from typing import TYPE_CHECKING

from kzoo.core.startup import make_lazy_getattr
from kzoo.pruning.config import Sparsity

if TYPE_CHECKING:
    from kzoo.pruning.compression import export
    from kzoo.pruning.pruner import prune
    from kzoo.pruning.table import sparsity_table

__all__ = ["Sparsity", "export", "prune", "sparsity_table"]

__getattr__ = make_lazy_getattr(
    __name__, {"compression": ["export"], "pruner": ["prune"], "table": ["sparsity_table"]}
)
