"""The orbit animation and the pose grid of one scene."""

import numpy as np
from PIL import Image

from kzoo.models.gqn.cameras import CameraModel
from kzoo.models.gqn.model import GQN
from kzoo.visualization import GRID_PADDING, make_grid

_PAUSE_FRAMES = np.zeros(15, int)
_MAX_VIEWS = 4


def render_orbit(
    model: GQN, images: np.ndarray, viewpoints: np.ndarray, camera_model: CameraModel, seed: int
) -> list[np.ndarray]:
    """Renders an orbit from one context view, a pause while views are added, and a second orbit.

    Each frame has independent noise, so uncertain regions flicker. A header shows the context.
    """
    if camera_model.has_fixed_pitch:
        first_orbit, last_orbit = np.r_[np.arange(60), _PAUSE_FRAMES], np.arange(120)
    else:
        first_orbit, last_orbit = np.arange(30, 180), np.arange(180)
    segments = first_orbit, _PAUSE_FRAMES, _PAUSE_FRAMES, np.r_[_PAUSE_FRAMES, last_orbit]
    padding = [(0, GRID_PADDING), (GRID_PADDING, GRID_PADDING), (0, 0)]
    frames = []
    for view_count, frame_indices in enumerate(segments, start=1):
        context = images[:view_count]
        placeholders = np.full((_MAX_VIEWS - len(context), *context.shape[1:]), 230, "uint8")
        header = make_grid(np.concatenate([context, placeholders]), _MAX_VIEWS)
        size = header.shape[1] - 2 * GRID_PADDING
        representation = model.encode(context, viewpoints[:view_count])
        path = camera_model.make_orbit(frame_indices)
        for image in model.render(representation, path, seed * _MAX_VIEWS + view_count):
            resized = Image.fromarray(image).resize((size, size), Image.Resampling.NEAREST)
            padded = np.pad(np.asarray(resized), padding, constant_values=255)
            frames.append(np.vstack([header, padded]))
    return frames


def render_pose_grid(
    model: GQN, images: np.ndarray, viewpoints: np.ndarray, camera_model: CameraModel, seed: int
) -> np.ndarray:
    """Renders 10 elevations by 10 azimuths of a scene, below its three context views."""
    representation = model.encode(images[:3], viewpoints[:3])
    grid = make_grid(model.render(representation, camera_model.make_pose_grid(), seed), 10)
    header = make_grid(images[:3], 3)
    margin = grid.shape[1] - header.shape[1]
    padding = [(0, 6 * GRID_PADDING), (margin // 2, margin - margin // 2), (0, 0)]
    return np.vstack([np.pad(header, padding, constant_values=255), grid])
