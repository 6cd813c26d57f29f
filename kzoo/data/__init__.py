"""Image sources, decoding, splits and batches. Importing this package does not import Keras."""

from kzoo.data.classes import read_class_names
from kzoo.data.config import Data
from kzoo.data.cubes import as_viewpoints
from kzoo.data.images import read_image

__all__ = ["Data", "as_viewpoints", "read_class_names", "read_image"]
