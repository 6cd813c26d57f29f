"""Random brush stroke masks, sampled inside the training step from each example's noise."""

import math

from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.noise import Noise
from kzoo.ops.cpu.unfused import cast, concatenate, multiply, stack

_MAX_SEGMENTS = 11


def sample_masks(noise: Noise, size: tuple[int, int], large: bool, scale: float | None) -> Tensor:
    """Samples the paper's small or `large` masks, as `(batch, *size, 1)` float32 with 1 if masked.

    `scale` multiplies the stroke thickness. None is proportional to `size`, and 1 at 256x256.
    """
    (height, width), diagonal = size, math.hypot(*size)
    max_strokes = 3 if large else 7
    per_stroke, per_segment = (max_strokes, 1), (max_strokes, _MAX_SEGMENTS)
    segment_indices = ops.arange(_MAX_SEGMENTS, dtype="float32")

    def sample_integers(label: str, low: int, high: int, shape: tuple[int, int]) -> Tensor:
        return ops.minimum(ops.floor(low + noise.uniform(label, shape) * (high - low + 1)), high)

    if large:
        lengths = diagonal / 8 + diagonal // 16 * noise.normal("lengths", per_segment)
        lengths = ops.clip(lengths, 0, diagonal / 4)
        below = 2 * math.pi / 15 * noise.uniform("less", per_segment)
        above = 2 * math.pi / 15 * noise.uniform("more", per_segment)
        angles = 2 * math.pi / 5 - below + (below + above) * noise.uniform("angles", per_segment)
        angles = angles * (2 * (segment_indices % 2) - 1)
    else:
        lengths = 1 + (diagonal / 12 - 1) * noise.uniform("lengths", per_segment)
        angle_offsets = ops.cumsum(math.pi / 4 * (noise.uniform("angles", per_segment) - 0.5), 2)
        headings = 2 * math.pi * noise.uniform("heading", per_stroke)
        angles = headings + angle_offsets + math.pi * segment_indices

    extent = ops.array([width, height], "float32")
    displacements = multiply(ops.stack([ops.sin(angles), ops.cos(angles)], 3), lengths[..., None])
    points = [ops.floor(noise.uniform("starts", (max_strokes, 2)) * extent)]
    for index in range(_MAX_SEGMENTS):
        points.append(ops.floor(ops.clip(points[-1] + displacements[:, :, index], 0.0, extent)))
    path = stack(points, axis=2)

    scale = math.sqrt(height * width) / 256 if scale is None else scale
    min_thickness, max_thickness = (12, 39) if large else (5, 29)
    thickness = sample_integers("thickness", min_thickness, max_thickness, per_stroke)
    radii = ops.ceil(scale * thickness / 2) + 0.25
    stroke_indices = ops.arange(max_strokes, dtype="float32")[:, None]
    is_used = ops.logical_and(
        stroke_indices < sample_integers("strokes", 1, max_strokes, (1, 1)),
        segment_indices < sample_integers("segments", 4 if large else 1, _MAX_SEGMENTS, per_stroke),
    )
    starts, ends = path[:, :, :-1], path[:, :, 1:]
    return _rasterize_segments(starts, ends, ops.where(is_used, radii**2, -1.0), size)


def _rasterize_segments(
    starts: Tensor, ends: Tensor, squared_radii: Tensor, size: tuple[int, int]
) -> Tensor:
    """Returns a mask of the pixels whose squared distance to a segment is within its radius²."""
    deltas = ends - starts
    inverse_squares = 1 / ops.maximum(ops.sum(deltas * deltas, axis=3, keepdims=True), 1)
    segments = concatenate([starts, deltas, inverse_squares, squared_radii[..., None]], axis=3)
    rows, columns = (ops.arange(length, dtype="float32") for length in size)
    max_margin = None
    # Vectorizing this loop takes gigabytes in eager mode.
    for stroke in ops.unstack(segments[:, :, :, None, None], axis=1):
        x0, y0, dx, dy, inverse_square, squared_radius = ops.unstack(stroke, axis=4)
        x, y = columns - x0, rows[:, None] - y0
        t = ops.clip(x * (dx * inverse_square) + y * (dy * inverse_square), 0.0, 1.0)
        margin = ops.max(squared_radius - ops.square(x - t * dx) - ops.square(y - t * dy), 1)
        max_margin = margin if max_margin is None else ops.maximum(max_margin, margin)
    return cast(ops.greater_equal(max_margin, 0), "float32")[..., None]
