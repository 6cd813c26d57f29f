"""Operations on many small tensors at once, for backends that launch a kernel per operation."""

import math
from collections.abc import Callable, Sequence

from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor

_MAX_MERGED_SIZE = 2**18  # copying a larger tensor costs more than a separate kernel


def merge_small(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the large `tensors`, followed by one vector of the elements of all small ones."""
    small = [ops.reshape(x, (-1,)) for x in tensors if _is_small(x)]
    large = [x for x in tensors if not _is_small(x)]
    return [*large, ops.concatenate(small)] if small else large


def map_elementwise(function: Callable[..., Tensor], *lists: Sequence[Tensor]) -> list[Tensor]:
    """Returns `map(function, *lists)` for lists of equal shapes, in one call for small tensors."""
    results = list(map(function, *map(merge_small, lists), strict=True))
    large, outputs, end = iter(results), [], 0
    for x in lists[0]:
        if _is_small(x):
            start, end = end, end + math.prod(x.shape)
            outputs.append(ops.reshape(results[-1][start:end], x.shape))
        else:
            outputs.append(next(large))
    return outputs


def _is_small(x: Tensor) -> bool:
    return math.prod(x.shape) <= _MAX_MERGED_SIZE and not backend.uses_xla()  # XLA fuses instead
