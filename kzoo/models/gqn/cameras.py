"""Viewpoints, and camera paths around a scene in the data set's coordinate convention."""

import dataclasses
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from kzoo.core.errors import DataError
from kzoo.data.cubes import as_viewpoints


def validate_viewpoints(viewpoints: ArrayLike, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Returns `(*shape, 7)` float32 viewpoints, or raises `DataError`. None allows any `shape`.

    `viewpoints` may also have 5 values: x, y, z, and yaw and pitch in radians.
    """
    array = np.asarray(viewpoints)
    has_shape = array.shape[-1:] in ((5,), (7,)) and shape in (None, array.shape[:-1])
    if not has_shape or not array.size:
        axes = "..., " if shape is None else "".join(f"{size}, " for size in shape)
        raise DataError(
            f"`viewpoints` must have shape ({axes}7): x, y, z, cos yaw, sin yaw, cos pitch, "
            f"sin pitch. Received: shape={array.shape}."
        )
    if array.dtype.kind not in "iuf":
        raise DataError(f"`viewpoints` must be finite numbers. Received: dtype={array.dtype}.")
    if not np.isfinite(array).all():
        raise DataError("`viewpoints` must be finite numbers. Received: NaN or infinity.")
    return as_viewpoints(array) if array.shape[-1] == 5 else array.astype("float32")


@dataclasses.dataclass(frozen=True)
class CameraModel:
    """A data set's camera position as an affine function of the viewing direction.

    The model is exact for cameras on a sphere or a ring, with any up axis. For freely moving
    cameras it has a constant position, so its paths only rotate.

    Attributes:
        coefficients: `(4, 3)`, the map from a direction in homogeneous coordinates to a position.
        pitch_range: The minimum and maximum pitch, in radians.
    """

    coefficients: np.ndarray
    pitch_range: tuple[float, float]

    @classmethod
    def from_viewpoints(cls, viewpoints: np.ndarray) -> Self:
        """Fits `(..., 7)` viewpoints. If the fit is poor, uses the first viewpoint's position."""
        viewpoints = viewpoints.reshape(-1, 7).astype(float)
        positions, directions = viewpoints[:, :3], _compute_directions(*viewpoints[:, 3:].T)
        coefficients = np.linalg.lstsq(directions, positions, rcond=1e-4)[0]
        residuals = directions @ coefficients - positions
        if np.var(residuals, 0).sum() > 0.2 * np.var(positions, 0).sum():
            coefficients = np.vstack([np.zeros((3, 3)), positions[0]])
        pitch = np.arctan2(viewpoints[:, 6], viewpoints[:, 5])
        return cls(coefficients, (pitch.min(), pitch.max()))

    @property
    def has_fixed_pitch(self) -> bool:
        """Whether the pitch is nearly constant, as in the rooms data sets."""
        return self.pitch_range[1] - self.pitch_range[0] < 0.1

    def compute_viewpoints(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Returns the viewpoints of cameras in the directions (sin a, sin b, cos a), with y up."""
        yaw, pitch = np.broadcast_arrays(a, np.clip(-np.arctan(np.sin(b)), *self.pitch_range))
        directions = _compute_directions(np.cos(yaw), np.sin(yaw), np.cos(pitch), np.sin(pitch))
        positions = directions @ self.coefficients
        return as_viewpoints(np.concatenate([positions, yaw[..., None], pitch[..., None]], axis=-1))

    def make_orbit(self, frames: np.ndarray) -> np.ndarray:
        """Returns the viewpoints at `frames`: 60 per revolution, with one pass below the scene."""
        a = np.pi * frames / 30 + (0 if self.has_fixed_pitch else np.pi / 4)
        b = np.interp(frames, [45, 75, 120, 150], np.array([1, -1, -1, 1]) * np.pi / 3)
        return self.compute_viewpoints(a, b)

    def make_pose_grid(self) -> np.ndarray:
        """Returns `(100, 7)` viewpoints: 10 elevations from top to bottom, by 10 azimuths."""
        fractions = np.arange(10) / 10
        a, b = np.pi - 2 * np.pi * fractions, np.pi / 2 - np.pi * fractions[:, None]
        return self.compute_viewpoints(a, b).reshape(-1, 7)


def _compute_directions(
    cos_yaw: np.ndarray, sin_yaw: np.ndarray, cos_pitch: np.ndarray, sin_pitch: np.ndarray
) -> np.ndarray:
    components = [cos_pitch * cos_yaw, cos_pitch * sin_yaw, sin_pitch, np.ones_like(sin_pitch)]
    return np.stack(components, axis=-1)
