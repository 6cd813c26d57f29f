"""Contextual attention (Yu et al., 2018), which copies masked features from similar patches."""

from keras import ops

from kzoo.core.backend import Tensor
from kzoo.models.inpaint.config import ZoomToInpaintConfig
from kzoo.ops.cpu.unfused import add_n, multiply
from kzoo.ops.image import depth_to_space, downsample_nearest, space_to_depth


def apply_attention(features: Tensor, mask: Tensor, config: ZoomToInpaintConfig) -> Tensor:
    """Replaces `features` where `mask`, of the same size, is 1 by a weighted mean of the others."""
    weights, totals = compute_attention_weights(
        ops.cast(features, "float32"), ops.cast(mask, "float32"), config
    )
    blocks = space_to_depth(features, config.attention_rate)
    values = ops.cast(ops.reshape(blocks, (*weights.shape[:2], -1)), "float32")
    attended = ops.cast(ops.matmul(weights, values) / totals, features.dtype)
    attended = depth_to_space(ops.reshape(attended, blocks.shape), config.attention_rate)
    return features * (1 - mask) + attended * mask


def compute_attention_weights(
    features: Tensor, mask: Tensor, config: ZoomToInpaintConfig
) -> tuple[Tensor, Tensor]:
    """Returns unnormalized `(batch, queries, keys)` weights in row-major order, and row sums."""
    padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
    grid = ops.pad(downsample_nearest(features, config.attention_rate), padding)
    grid_mask = ops.pad(downsample_nearest(mask, config.attention_rate), padding)
    batch_size, rows, columns = grid.shape[0], grid.shape[1] - 2, grid.shape[2] - 2
    taps = [(slice(i, i + rows), slice(j, j + columns)) for i in range(3) for j in range(3)]

    def sum_patches(x: Tensor) -> Tensor:
        return ops.reshape(sum(x[:, i, j] for i, j in taps), (batch_size, -1))

    # The inner product of two 3x3 patches is the sum of nine inner products of pixels.
    pixels = ops.reshape(grid, (batch_size, -1, grid.shape[3]))
    gram = ops.matmul(pixels, ops.transpose(pixels, (0, 2, 1)))
    gram = ops.reshape(gram, (batch_size, *grid.shape[1:3], *grid.shape[1:3]))
    scores = sum(gram[:, i, j, i, j] for i, j in taps)
    scores = ops.reshape(scores, (batch_size, rows * columns, -1))
    inverse_norms = ops.rsqrt(ops.maximum(sum_patches(ops.sum(grid * grid, axis=3)), 1e-18))
    scores = multiply(scores, config.softmax_scale * inverse_norms[:, :, None])
    if radius := config.propagation_size // 2:
        scores = _propagate_scores(scores, radius, rows * columns, 1)
        scores = _propagate_scores(scores, radius, rows, columns)

    is_valid = ops.cast(sum_patches(grid_mask[..., 0]) == 0, "float32")[:, None]
    if config.attention_mode == "stable":
        scores = scores + (is_valid - 1) * 1e30
        # The lower bound makes all weights 0 if no key is valid.
        maximum = ops.maximum(ops.max(scores, axis=2, keepdims=True), -1e29)
        weights = ops.exp(scores - ops.stop_gradient(maximum))
    else:
        weights = is_valid * ops.exp(scores - ops.max(scores, axis=2, keepdims=True))
    return weights, ops.maximum(ops.sum(weights, axis=2, keepdims=True), 1e-9)


def _propagate_scores(scores: Tensor, radius: int, rows: int, columns: int) -> Tensor:
    """Sums scores[i + t, j + t] over |t| ≤ `radius`, with grid cells in column-major order.

    In that order, the row after the last is the first row shifted by one column. Padding with such
    rows makes each step of t a shift by one row of the row-major grid, so no transpose is needed.
    """
    cell_count = rows * columns
    for axis in (1, 2):
        before = [_wrap_row(scores, axis, row, rows, columns) for row in range(-radius, 0)]
        after = [_wrap_row(scores, axis, row, rows, columns) for row in range(rows, rows + radius)]
        scores = ops.concatenate([*before, scores, *after], axis)
    starts = range(0, 2 * radius * columns + 1, columns)
    return add_n(scores[:, i : i + cell_count, i : i + cell_count] for i in starts)


def _wrap_row(scores: Tensor, axis: int, row: int, rows: int, columns: int) -> Tensor:
    """Returns the scores along `axis` of a `row` outside the grid, by column-major wraparound."""
    shift = max(min(row // rows, columns), -columns)
    offset = row % rows * columns
    start, stop = offset + max(shift, 0), offset + columns + min(shift, 0)
    padding = [(0, 0)] * 3
    padding[axis] = max(-shift, 0), max(shift, 0)
    return ops.pad(scores[:, start:stop] if axis == 1 else scores[:, :, start:stop], padding)
