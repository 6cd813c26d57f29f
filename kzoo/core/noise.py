"""Random numbers as a pure function of seed, step, example and name.

Keras' generators differ by backend, cannot be sampled inside a jax loop, and give every replica
the same numbers. `Noise` uses an integer hash instead, so an example's noise is the same on any
backend, device count or micro-batch size, and there is no state to save.
"""

import dataclasses
import math
import zlib
from typing import Self

import numpy as np
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.tensors import prevent_recomputation

# The multipliers of Wellons' "lowbias32" hash, and 2**32 over the golden ratio, as int32: the one
# integer type whose products wrap around on all three backends.
_FACTOR_1, _FACTOR_2, _GOLDEN = (
    np.array([0x7FEB352D, 0x846CA68B, 0x9E3779B9]).astype("int32").tolist()
)


def make_seed_key(seed: int) -> np.ndarray:
    """Expands `seed` into the two int32 words that `Noise.of` takes."""
    return np.random.SeedSequence(seed).generate_state(2).view("int32")


def hash_label(label: str) -> int:
    """Returns the integer that `Noise` treats as equivalent to the label or name `label`."""
    return zlib.crc32(label.encode()) >> 1


@dataclasses.dataclass(frozen=True)
class Noise:
    """A counter-based random number generator, with an independent stream for each example.

    Equal names produce equal values, so use a unique name per call, and `fold` in loop counters.

    Attributes:
        keys: `(batch, 2)` int32.
    """

    keys: Tensor

    @classmethod
    def of(cls, key: Tensor, examples: Tensor) -> Self:
        """Creates the streams for the `(batch,)` indices `examples`, from a `make_seed_key` key."""
        return cls(ops.expand_dims(key, 0)).fold(ops.expand_dims(examples, 1))

    def fold(self, label: str | int | Tensor) -> Self:
        """Returns new streams that are independent for each `label`."""
        if isinstance(label, str):
            label = hash_label(label)
        keys = self.keys + ops.convert_to_tensor(label, "int32") * _GOLDEN
        return dataclasses.replace(self, keys=_hash_words(keys, _GOLDEN))

    def uniform(self, name: str, shape: tuple[int, ...] = ()) -> Tensor:
        """Samples `(batch, *shape)` float32 values strictly between 0 and 1."""
        bits = self._generate_bits(name, math.prod(shape)) & (2**23 - 1)
        return ops.reshape((ops.cast(bits, "float32") + 0.5) * 2.0**-23, (-1, *shape))

    def normal(self, name: str, shape: tuple[int, ...] = ()) -> Tensor:
        """Samples `(batch, *shape)` standard normal float32 values."""
        return math.sqrt(2) * ops.erfinv(2 * self.uniform(name, shape) - 1)

    def integers(self, name: str, count: int) -> Tensor:
        """Samples `(batch,)` int32 values from 0 to `count - 1`."""
        return ops.minimum(ops.cast(self.uniform(name) * count, "int32"), count - 1)

    def dropout(self, name: str | Tensor, x: Tensor, rate: float) -> Tensor:
        """Applies inverted dropout at `rate` to `x`, whose first axis is in example order."""
        features = x.shape[-1]
        positions = math.prod(x.shape[:-1]) // self.keys.shape[0]
        bits = prevent_recomputation(self._generate_bits(name, features + positions) | 1)
        # Multiply-shift hashing: the product of a position's and a feature's odd number is uniform,
        # and costs a tenth of a full hash.
        mask = bits[:, features:, None] * bits[:, None, :features] >= int((rate - 0.5) * 2**32)
        return x * (ops.cast(ops.reshape(mask, x.shape), x.dtype) * (1 / (1 - rate)))

    def _generate_bits(self, name: str | Tensor, count: int) -> Tensor:
        keys = self.fold(name).keys
        return _hash_words(ops.arange(count, dtype="int32") * _GOLDEN + keys[:, :1], keys[:, 1:])


def _hash_words(x: Tensor, salt: Tensor) -> Tensor:
    x = _xor_shift(x, 16) * _FACTOR_1
    x = _xor_shift(x ^ salt, 15) * _FACTOR_2
    return _xor_shift(x, 16)


def _xor_shift(x: Tensor, bits: int) -> Tensor:
    return x ^ (ops.right_shift(x, bits) & (2 ** (32 - bits) - 1))  # the mask undoes the sign
