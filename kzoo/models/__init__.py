"""The models: `keras.Model` subclasses that also work without a recipe."""

from typing import TYPE_CHECKING

from kzoo.core.startup import make_lazy_getattr, register_with_keras
from kzoo.models.axial.config import AxialTransformerConfig
from kzoo.models.ebm.config import RecoveryEBMConfig
from kzoo.models.gqn.config import GQNConfig
from kzoo.models.inpaint.config import ZoomToInpaintConfig
from kzoo.models.sparse.config import SparseClassifierConfig, SparseConfig

if TYPE_CHECKING:
    from kzoo.models.axial.model import AxialTransformer
    from kzoo.models.ebm.model import RecoveryEBM
    from kzoo.models.gqn.model import GQN
    from kzoo.models.inpaint.model import ZoomToInpaint
    from kzoo.models.sparse.classifier import SparseClassifier
    from kzoo.models.sparse.wrapper import Sparse

__all__ = [
    "GQN",
    "AxialTransformer",
    "AxialTransformerConfig",
    "GQNConfig",
    "RecoveryEBM",
    "RecoveryEBMConfig",
    "Sparse",
    "SparseClassifier",
    "SparseClassifierConfig",
    "SparseConfig",
    "ZoomToInpaint",
    "ZoomToInpaintConfig",
]

_MODEL_CLASSES = {
    "axial.model": ["AxialTransformer"],
    "gqn.model": ["GQN"],
    "ebm.model": ["RecoveryEBM"],
    "sparse.wrapper": ["Sparse"],
    "sparse.classifier": ["SparseClassifier"],
    "inpaint.model": ["ZoomToInpaint"],
}
__getattr__ = make_lazy_getattr(__name__, _MODEL_CLASSES)

register_with_keras(
    {name: __name__ for names in _MODEL_CLASSES.values() for name in names}
    | dict.fromkeys(["OptimizerGroup", "HeavyBall", "CorrectedAdam"], "kzoo.core.optimizers")
    | {"LearningRate": "kzoo.core.schedules", "Perceptual": "kzoo.losses"}
)
