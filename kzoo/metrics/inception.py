"""The Inception graph of 2015-12-05 (Szegedy et al., 2016), for inference in float32.

Weights have torchvision's names, and determine each kernel's shape. Batch norm is folded into the
kernels. The leading 1x1 convolutions of a block's branches are fused into one matrix product.
Average pooling is applied after its 1x1 convolution, which is equivalent and has fewer channels.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from kzoo.core.backend import Tensor
from kzoo.core.compilation import compile_function
from kzoo.ops.cpu.convolution import select_inference_algorithm

_INPUT_SIZE = 299
_EPSILON = 1e-3


class _Conv(NamedTuple):
    name: str
    stride: int = 1
    padding: str = "same"
    pool: str | None = None  # "average" or "max": a 3x3 pool of stride 1 on its input


_MAX_POOL = "max_pool"  # a 3x3 max pool of stride 2


def _make_chain(branch: str, count: int, downsample: bool = False) -> list[Any]:
    convs = [_Conv(f"{branch}_{i + 1}") for i in range(count)]
    return [*convs[:-1], _Conv(convs[-1].name, 2, "valid")] if downsample else convs


def _make_forked_chain(branch: str, count: int) -> list[Any]:
    return [*_make_chain(branch, count), [_Conv(f"{branch}_{count + 1}{end}") for end in "ab"]]


def _make_block(*middle: list[Any], pool: str = "average") -> list[list[Any]]:
    return [[_Conv("branch1x1")], *middle, [_Conv("branch_pool", pool=pool)]]


_STEM = [
    _Conv("Conv2d_1a_3x3", 2, "valid"),
    _Conv("Conv2d_2a_3x3", 1, "valid"),
    _Conv("Conv2d_2b_3x3"),
    _MAX_POOL,
    _Conv("Conv2d_3b_1x1"),
    _Conv("Conv2d_4a_3x3", 1, "valid"),
    _MAX_POOL,
]
_BLOCK_35X35 = _make_block(_make_chain("branch5x5", 2), _make_chain("branch3x3dbl", 3))
_BLOCK_17X17 = _make_block(_make_chain("branch7x7", 3), _make_chain("branch7x7dbl", 5))
_BRANCHES_8X8 = _make_forked_chain("branch3x3", 1), _make_forked_chain("branch3x3dbl", 2)

# A block concatenates its branches along the channels. A list within a branch is a fork.
_BLOCKS: dict[str, list[list[Any]]] = {
    "": [_STEM],
    **dict.fromkeys(["Mixed_5b.", "Mixed_5c.", "Mixed_5d."], _BLOCK_35X35),
    "Mixed_6a.": [
        [_Conv("branch3x3", 2, "valid")],
        _make_chain("branch3x3dbl", 3, downsample=True),
        [_MAX_POOL],
    ],
    **dict.fromkeys(["Mixed_6b.", "Mixed_6c.", "Mixed_6d.", "Mixed_6e."], _BLOCK_17X17),
    "Mixed_7a.": [
        _make_chain("branch3x3", 2, downsample=True),
        _make_chain("branch7x7x3", 4, downsample=True),
        [_MAX_POOL],
    ],
    "Mixed_7b.": _make_block(*_BRANCHES_8X8),
    "Mixed_7c.": _make_block(*_BRANCHES_8X8, pool="max"),  # later versions use average pooling here
}


class Inception:
    """Maps `(batch_size, 299, 299, 3)` pixels from 0 to 255 to `(batch_size, 2048)` features."""

    def __init__(self, weights: Mapping[str, np.ndarray], batch_size: int) -> None:
        kernels, biases = _fold_batch_norm(weights)
        self._shapes = {name: kernel.shape for name, kernel in kernels.items()}
        self._batch_size = batch_size
        kernels, self._biases = tree.map_structure(ops.convert_to_tensor, (kernels, biases))
        self._kernels = compile_function(self._prepare_kernels)(kernels)
        self._compiled = compile_function(self._compute_features)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        features = self._compiled(self._kernels, self._biases, ops.convert_to_tensor(pixels))
        return ops.convert_to_numpy(features)

    def _select_algorithms(self) -> dict[str, Any]:
        """Selects each convolution's algorithm for the size of its input."""
        return {
            name: select_inference_algorithm(
                self._shapes[name], (self._batch_size, size, size), conv.stride, conv.padding
            )
            for name, conv, size in _iterate_convolutions()
            if name in self._shapes  # the others are fused
        }

    def _prepare_kernels(self, kernels: dict[str, Tensor]) -> dict[str, Tensor]:
        algorithms = self._select_algorithms()
        return kernels | {name: algorithms[name].prepare(kernels[name]) for name in algorithms}

    def _compute_features(
        self, kernels: dict[str, Tensor], biases: dict[str, Tensor], x: Tensor
    ) -> Tensor:
        algorithms = self._select_algorithms()

        def apply_step(step: Any, x: Tensor) -> Tensor:
            if step is _MAX_POOL:
                return ops.max_pool(x, 3, 2, data_format="channels_last")
            if isinstance(step, list):
                return ops.concatenate([apply_step(fork, x) for fork in step], axis=-1)
            name = block + step.name
            if step.pool == "max":
                x = ops.max_pool(x, 3, 1, "same", "channels_last")
            y = fused[name] if name in fused else algorithms[name].apply(x, kernels[name])
            if step.pool == "average":
                y = _apply_average_pool(y)
            return ops.relu(y + biases[name])

        x = (x - 128) / 128
        for block, branches in _BLOCKS.items():
            fused, outputs = {}, []
            if names := _list_fused_convolutions(block):
                product, start = ops.matmul(x, kernels[block]), 0
                for name in names:
                    fused[name] = product[..., start : start + biases[name].shape[0]]
                    start += biases[name].shape[0]
            for branch in branches:
                outputs.append(functools.reduce(lambda y, step: apply_step(step, y), branch, x))
            x = ops.concatenate(outputs, axis=-1)
        return ops.mean(x, axis=(1, 2))


def _apply_average_pool(x: Tensor) -> Tensor:
    return ops.average_pool(x, 3, 1, "same", "channels_last")  # the divisor excludes padding


def _iterate_convolutions() -> Iterator[tuple[str, _Conv, int]]:
    """Yields the weight name of each convolution, the convolution, and the size of its input."""
    size = _INPUT_SIZE
    for block, branches in _BLOCKS.items():
        block_input_size = size
        for branch in branches:
            size = block_input_size
            for step in (leaf for x in branch for leaf in (x if isinstance(x, list) else [x])):
                if step is _MAX_POOL:
                    size = (size - 3) // 2 + 1
                    continue
                yield block + step.name, step, size
                if step.padding == "valid":
                    size = (size - 3) // step.stride + 1


def _list_fused_convolutions(block: str) -> list[str]:
    """Returns the names of the 1x1 convolutions that can be applied directly to a block's input."""
    leading = [branch[0] for branch in _BLOCKS[block] if branch[0] is not _MAX_POOL]
    return [block + conv.name for conv in leading if conv.stride == 1 and conv.pool != "max"]


def _fold_batch_norm(weights: Mapping[str, np.ndarray]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns kernels and biases by name. A block's fused matrix has the block's name."""
    kernels, biases = {}, {}
    for name, _, _ in _iterate_convolutions():
        keys = "weight", "bias", "running_mean", "running_var"
        gamma, beta, mean, variance = (weights[f"{name}.bn.{key}"] for key in keys)
        scale = gamma / np.sqrt(variance + _EPSILON)
        kernel = weights[f"{name}.conv.weight"].transpose(2, 3, 1, 0)
        kernels[name], biases[name] = np.multiply(kernel, scale, order="C"), beta - mean * scale
    for block in _BLOCKS:
        if names := _list_fused_convolutions(block):
            kernels[block] = np.concatenate([kernels.pop(name)[0, 0] for name in names], axis=1)
    return kernels, biases
