"""An image's samples at the depth and in the color space of its file."""

import dataclasses
from typing import Self

import numpy as np

BIT_DEPTHS = (8, 10, 12, 14, 16)
"""The usual depths of data in 16-bit samples."""

PREMULTIPLIED_ALPHA, STRAIGHT_ALPHA = 1, 2
"""Values of TIFF's ExtraSamples tag. 0 is a channel of unspecified meaning."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredImage:
    """A decoded image before any scaling or color conversion.

    `samples` is `(height, width, channels)`: 1 (grayscale or palette index), 3 (RGB) or 4 (CMYK)
    color channels, followed by the extra channels.
    """

    samples: np.ndarray
    max_value: int | None  # of full intensity. None for 16 bits, whose data may have fewer
    extra_channels: tuple[int, ...] = ()  # the TIFF ExtraSamples value of each
    white_is_zero: bool = False  # whether grayscale samples decrease with intensity
    palette: np.ndarray | None = None  # (count, 4) uint8 RGBA, if the color channel has indices
    icc_profile: bytes | None = None
    orientation: int = 1  # the file's EXIF orientation, already applied to `samples`
    resolution: tuple[float, float] | None = None  # the horizontal and vertical pixel density
    resolution_is_dpi: bool = True  # otherwise `resolution` has no unit
    packed_bits: int | None = None  # the bits per sample in the file, if not a multiple of 8
    is_lossy: bool = False  # whether the file has lossy compression

    @property
    def color_count(self) -> int:
        return self.samples.shape[2] - len(self.extra_channels)

    @property
    def colors(self) -> np.ndarray:
        return self.samples[..., : self.color_count]

    @property
    def alpha(self) -> np.ndarray | None:
        has_alpha = self.extra_channels[:1] in ((PREMULTIPLIED_ALPHA,), (STRAIGHT_ALPHA,))
        return self.samples[..., self.color_count] if has_alpha else None

    def get_max_sample(self) -> int | None:
        """Returns the largest color sample if the file does not state its depth, else None."""
        return None if self.max_value or self.palette is not None else int(self.colors.max())

    def get_opaque_value(self, max_value: int) -> int:
        """Returns the alpha of an opaque pixel, which may have more bits than the colors have."""
        alpha = self.alpha
        if alpha is None or alpha.dtype.kind == "f" or (maximum := int(alpha.max())) <= max_value:
            return max_value
        return maximum if maximum in (2**depth - 1 for depth in BIT_DEPTHS) else 65535

    def expand_palette(self) -> Self:
        """Returns the image with RGB or RGBA samples instead of palette indices."""
        if self.palette is None:
            return self
        samples = self.palette[self.samples[..., 0]]
        if self.alpha is not None:
            samples[..., 3] = np.rint(self.alpha * (255 / (self.max_value or 65535)))
        has_alpha = bool(samples[..., 3].min() < 255)
        return dataclasses.replace(
            self,
            samples=samples if has_alpha else samples[..., :3],
            max_value=255,
            extra_channels=(STRAIGHT_ALPHA,) if has_alpha else (),
            palette=None,
        )

    def normalize(self, max_value: int) -> np.ndarray:
        """Returns the colors and any straight alpha as float32 / `max_value`, clipped to 0..1."""
        colors = np.divide(self.colors, max_value, dtype="float32")
        alpha = self.alpha
        if alpha is not None:
            alpha = np.divide(alpha[..., None], self.get_opaque_value(max_value), dtype="float32")
            if self.extra_channels[0] == PREMULTIPLIED_ALPHA:
                np.divide(colors, alpha, out=colors, where=alpha > 0)
        if self.white_is_zero:
            np.subtract(1, colors, out=colors)
        values = colors if alpha is None else np.concatenate([colors, alpha], axis=2)
        return values.clip(0, 1, out=values)


def apply_orientation(samples: np.ndarray, orientation: int) -> np.ndarray:
    """Returns a view of `(height, width, ...)` samples as an EXIF orientation displays them."""
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        samples = samples[:, ::-1]
    return samples[::-1] if orientation in (3, 4, 7, 8) else samples
