"""Callbacks for kzoo's models and for any other Keras model."""

from kzoo.core.startup import require_backend

require_backend()

from kzoo.callbacks.checkpoint import Checkpoint  # noqa: E402
from kzoo.callbacks.ema import EMA  # noqa: E402
from kzoo.callbacks.fid import FID  # noqa: E402
from kzoo.callbacks.pruning import Pruning  # noqa: E402

__all__ = ["EMA", "FID", "Checkpoint", "Pruning"]
