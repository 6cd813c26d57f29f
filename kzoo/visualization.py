"""Image grids, heatmaps and rendered figures, as uint8 RGB arrays."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw

from kzoo.core.errors import ConfigError
from kzoo.io.files import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GRID_PADDING = 2
_TARGET_CELL_SIZE = 64
MAX_GRID_PIXELS = 250_000_000
_MAX_SIZE_BY_SUFFIX = {".jpg": 65_500, ".jpeg": 65_500, ".webp": 16_383}
_LABEL_WIDTH = 104


def validate_grid_size(count: int, shape: tuple[int, ...], name: str, suffix: str = ".png") -> None:
    """Raises `ConfigError` for the option `name` if `count` images exceed one grid."""
    height, width = shape[0], shape[1] * (1 if shape[2] in (1, 3) else shape[2])
    zoom = max(_TARGET_CELL_SIZE // max(height, width), 1)
    cell_height, cell_width = zoom * height + GRID_PADDING, zoom * width + GRID_PADDING
    max_size = _MAX_SIZE_BY_SUFFIX.get(suffix, 2**31)
    max_columns = (max_size - GRID_PADDING) // max(cell_height, cell_width)
    max_count = min(MAX_GRID_PIXELS // (cell_height * cell_width), max_columns**2)
    if count > max_count:
        raise ConfigError(
            f"{name} must be at most {max_count:,}, the number of these images that fit in one "
            f"{suffix} grid. Received: {count}."
        )


def make_grid(images: np.ndarray, columns: int | None = None) -> np.ndarray:
    """Tiles uint8 `(count, height, width, channels)` images into one RGB image, padded in white.

    Small images are upsampled by an integer factor. With other than 1 or 3 channels, the channels
    are concatenated horizontally in grayscale. `columns=None` makes the grid square.
    """
    if images.shape[3] not in (1, 3):
        images = np.concatenate(np.split(images, images.shape[3], axis=3), axis=2)
    zoom = max(_TARGET_CELL_SIZE // max(images.shape[1:3]), 1)
    height, width = (zoom * size for size in images.shape[1:3])
    cell_height, cell_width = height + GRID_PADDING, width + GRID_PADDING
    columns = columns or math.ceil(math.sqrt(len(images)))
    rows = math.ceil(len(images) / columns)
    grid_shape = rows * cell_height + GRID_PADDING, columns * cell_width + GRID_PADDING, 3
    grid = np.full(grid_shape, 255, "uint8")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        top, left = row * cell_height + GRID_PADDING, column * cell_width + GRID_PADDING
        grid[top : top + height, left : left + width] = image.repeat(zoom, 0).repeat(zoom, 1)
    return grid


def make_labeled_grid(rows: Mapping[str, np.ndarray]) -> np.ndarray:
    """Tiles `rows` of equally many images, each with its key as a label on the left."""
    grid = make_grid(np.concatenate(list(rows.values())), len(next(iter(rows.values()))))
    image = Image.fromarray(np.pad(grid, [(0, 0), (_LABEL_WIDTH, 0), (0, 0)], constant_values=255))
    for index, name in enumerate(rows):
        anchor = _LABEL_WIDTH - 6, (index + 0.5) * len(grid) / len(rows)
        ImageDraw.Draw(image).text(anchor, name, "black", anchor="rm", align="right", font_size=13)
    return np.array(image)


def make_heatmap(values: np.ndarray) -> np.ndarray:
    """Maps `values` from 0 (black) to 1 (pale yellow) to uint8 RGB, on a new last axis."""
    import matplotlib

    return matplotlib.colormaps["inferno"](values.astype(float).clip(0, 1), bytes=True)[..., :3]


def render_figure(figure: Figure) -> np.ndarray:
    """Rasterizes a Matplotlib figure to `(height, width, 3)` uint8."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def save_image(path: Path, image: np.ndarray) -> None:
    with atomic_write(path) as temporary_path:
        Image.fromarray(image).save(temporary_path)
