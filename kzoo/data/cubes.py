"""Shepard-Metzler objects: a few colored cubes, ray-cast with NumPy from any camera.

The scenes follow those of musyoku/gqn-dataset-renderer. y is up, and cameras are orthographic.
"""

import colorsys
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from kzoo.core.config import Config, PositiveCount
from kzoo.core.errors import ConfigError, DataError

EDGE = 0.25
DISTANCE = 2.0
HALF_WIDTH = 0.9
LIGHT = np.array([0.5721, 0.5878, 0.5721], "float32")
AMBIENT = 0.09

_NEIGHBOR_OFFSETS = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)]).tolist()
_LIGHT_LEVELS = AMBIENT + np.array([0, *LIGHT], "float32")  # in shadow, then lit from x, y and z
_EPSILON = 1e-5  # above the rounding error of a position, and below the shadow test's tolerance
_RAYS_PER_CHUNK = 2**17  # the intermediate arrays of one chunk fit in the CPU cache


class Cubes(Config):
    """The options of a source such as `cubes:parts=7,views=6`. A scene's index is its seed."""

    parts: Annotated[int, Field(ge=1, le=32)] = 5
    """The number of cubes in each object."""
    colours: PositiveCount = 10
    """The number of evenly spaced hues from which each cube's color is sampled."""
    views: Annotated[int, Field(ge=1, le=1000)] = 15
    """The number of views of each scene."""
    scenes: Annotated[int, Field(ge=1, le=10**8)] = 2_000_000
    """The number of training scenes."""
    held_out: Annotated[int, Field(ge=0, le=10**7)] = 1_000
    """The number of held-out scenes, in addition to `scenes`."""
    antialias: bool = False
    """Whether a pixel is the mean of four rays."""

    @classmethod
    def named(cls, source: str) -> Self:
        """Returns the config that a `data.source` such as `cubes:parts=7` describes."""
        return cls.from_options(source.partition(":")[2])

    @classmethod
    def from_options(cls, options: str | None) -> Self:
        """Parses comma-separated options such as `parts=7,views=6`. None gives the defaults."""
        pairs = (option.partition("=") for option in (options or "").split(",") if option.strip())
        try:
            return cls().override({name.strip(): value.strip() for name, _, value in pairs})
        except ConfigError as error:
            raise DataError(f"data.source is 'cubes:{options}': {error}") from None

    def draw(
        self, numbers: np.ndarray, size: int, views: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Renders scenes, and returns their uint8 images and their 7-value viewpoints.

        Args:
            numbers: `(count,)` scene indices.
            size: The height and width of the images.
            views: `(count, view_count)` indices of each scene's cameras.
        """
        centers, colors, positions = map(np.array, zip(*map(self.scene, numbers), strict=True))
        positions = np.take_along_axis(positions, views[..., None], axis=1)
        images = render_cubes(centers, colors, positions, size, self.antialias)
        return images, make_viewpoints(positions)

    def scene(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Generates scene `number`: its cube centers, cube colors and camera positions."""
        rng, cells = np.random.default_rng(int(number)), [(0, 0, 0)]
        while len(cells) < self.parts:
            x, y, z = cells[-1]
            neighbors = [(x + dx, y + dy, z + dz) for dx, dy, dz in _NEIGHBOR_OFFSETS]
            free = [cell for cell in neighbors if cell not in cells]
            cells = [*cells, free[int(rng.random() * len(free))]] if free else cells[:1]
        hues = rng.integers(self.colours, size=self.parts) / self.colours
        positions = rng.standard_normal((self.views, 3))
        return (
            EDGE * (cells - np.rint(np.mean(cells, axis=0))),
            np.array([colorsys.hsv_to_rgb(hue, 1, 1) for hue in hues]),
            DISTANCE * positions / np.linalg.norm(positions, axis=1, keepdims=True),
        )


def as_viewpoints(cameras: np.ndarray) -> np.ndarray:
    """Converts (x, y, z, yaw, pitch) to (x, y, z, cos yaw, sin yaw, cos pitch, sin pitch)."""
    rotation = [f(cameras[..., axis, None]) for axis in (3, 4) for f in (np.cos, np.sin)]
    return np.concatenate([cameras[..., :3], *rotation], axis=-1).astype("float32")


def make_viewpoints(positions: np.ndarray) -> np.ndarray:
    """Returns the viewpoints of cameras that look at the origin."""
    x, y, z = np.moveaxis(positions, -1, 0)
    yaw, pitch = np.arctan2(x, z), -np.arctan2(y, np.hypot(x, z))
    return as_viewpoints(np.stack([x, y, z, yaw, pitch], axis=-1))


def render_cubes(
    centers: np.ndarray,
    colors: np.ndarray,
    positions: np.ndarray,
    size: int,
    antialias: bool = False,
) -> np.ndarray:
    """Renders `(scenes, parts, 3)` cubes from `(scenes, views, 3)` camera positions, as uint8."""
    scene_count, view_count, _ = positions.shape
    ray_grid_size = 2 * size if antialias else size
    centers, colors = (np.repeat(x, view_count, 0).astype("float32") for x in (centers, colors))
    cameras = make_viewpoints(positions).reshape(-1, 7)
    chunk_size = _RAYS_PER_CHUNK // ray_grid_size**2 + 1
    images = np.zeros((len(cameras), size * size, 3), "uint8")
    for start in range(0, len(cameras), chunk_size):
        chunk = slice(start, start + chunk_size)
        ray, shade = _cast_rays(centers[chunk], cameras[chunk], ray_grid_size)
        # By light level, cube and view, which is the order that `shade` indexes.
        palette = colors[chunk].swapaxes(0, 1).reshape(-1, 3) * _LIGHT_LEVELS[:, None, None]
        palette = 255 * palette.reshape(-1, 3) ** (1 / 2.2)
        pixels = images[chunk].reshape(-1, 3)
        if antialias:
            row = ray // ray_grid_size  # of the chunk's images, stacked vertically
            pixel = row // 2 * size + (ray - row * ray_grid_size) // 2
            for channel, values in enumerate(palette.T.astype(float)):
                sums = np.bincount(pixel, values.take(shade), len(pixels))
                pixels[:, channel] = np.rint(sums / 4)
        else:  # as 3-byte items, which NumPy copies faster than rows
            pixels.view("V3").put(ray, np.rint(palette).astype("uint8").view("V3").take(shade))
    return images.reshape(scene_count, view_count, size, size, 3)


def _cast_rays(centers: np.ndarray, cameras: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """Returns two flat indices for each ray that hits a cube.

    The first is into `(views, size, size)`, and the second into `(light levels, cubes, views)`.
    Vectors have x, y and z on their first axis.
    """
    cos_yaw, sin_yaw, cos_pitch, sin_pitch = cameras[:, 3:].T
    right = np.stack([cos_yaw, 0 * cos_yaw, -sin_yaw])
    down = -np.stack([sin_yaw * sin_pitch, cos_pitch, cos_yaw * sin_pitch])
    heading = -cameras[:, :3].T / np.linalg.norm(cameras[:, :3], axis=1)
    heading = np.where(np.abs(heading) < 1e-6, np.float32(1e-6), heading)
    centers = np.ascontiguousarray(centers.transpose(2, 1, 0))
    heading = np.repeat(heading[:, None], centers.shape[1], axis=1)  # long inner loops are faster
    pixel_size, view_count, cube_count = 2 * HALF_WIDTH / size, len(cameras), centers[0].size

    # A cube is tested only against the square window of rays that could hit it.
    window_size = min(int(EDGE * 3**0.5 / pixel_size) + 1, size)
    lines, offsets = [], []
    for direction in (down, right):
        middle = (centers * direction[:, None]).sum(0) / pixel_size + (size - 1) / 2
        first = np.ceil(middle - window_size / 2).clip(0, size - window_size).astype(int)
        lines.append(first + np.arange(window_size)[:, None, None])
        coordinates = np.float32(pixel_size) * (lines[-1].astype("float32") - (size - 1) / 2)
        offsets.append(coordinates * direction[:, None, None])
    origins = offsets[0][:, :, None] + offsets[1][:, None]  # by row, column, cube and view
    near, far = _intersect_slabs(origins, heading[:, None, None], centers[:, None, None])
    distance = near.max(axis=0)
    hit = np.flatnonzero(distance < far)
    rays = ((np.arange(view_count) * size + lines[0]) * size)[:, None] + lines[1]
    ray, depth = rays.take(hit), distance.take(hit)

    nearest = np.full(view_count * size**2, np.inf, "float32")
    np.minimum.at(nearest, ray, depth)
    is_visible = depth == nearest.take(ray)
    hit, ray = hit[is_visible], ray[is_visible]
    axes = (near[0] != distance) * (np.uint8(1) + (near[1] != distance))  # a fast `argmax`
    cube = hit - hit // cube_count * cube_count  # a fast `%`, into `(cubes, views)`
    face = cube + cube_count * axes.take(hit).astype(int)

    faces_light = heading < 0  # only +x, +y and +z do
    tested = np.flatnonzero((faces_light & _find_shadowable_faces(centers)).take(face))
    hit, tested_cube = hit[tested], cube[tested]
    points = origins.reshape(3, -1).take(hit, 1)
    points += distance.take(hit) * heading.reshape(3, -1).take(tested_cube, 1)
    occluders = centers.take(tested_cube % view_count, 2)
    near, far = _intersect_slabs(points[:, None], LIGHT[:, None, None], occluders)
    is_lit = faces_light.take(face)
    is_lit[tested] = (far < np.maximum(near.max(axis=0), 0) + 1e-4).all(axis=0)
    return ray, np.where(is_lit, face + cube_count, cube)


def _find_shadowable_faces(centers: np.ndarray) -> np.ndarray:
    """Returns whether each cube's +x, +y and +z face may be in the shadow of another cube.

    Light arrives from +x, +y and +z, so that cube must extend past the face's point in all three.
    """
    offsets = centers[:, :, None] - centers[:, None]  # by axis, occluder, cube and view
    return ((offsets > _EPSILON) & (offsets > _EPSILON - EDGE).all(axis=0)).any(axis=1)


def _intersect_slabs(
    origins: np.ndarray, heading: np.ndarray, center: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Returns the ray distances to the entry of each of a cube's 3 slabs, and to the first exit."""
    midpoints, half_extent = (center - origins) / heading, np.float32(EDGE / 2) / np.abs(heading)
    return midpoints - half_extent, (midpoints + half_extent).min(axis=0)
