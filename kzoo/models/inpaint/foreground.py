"""Separating the foreground of a mask from soft edges, noise and compression artifacts."""

import numpy as np
from scipy import ndimage

_MAX_SMALL_LABEL = 32
_RINGING_RADIUS = 16  # a JPEG block with chroma subsampling
_MAX_SPECK_LENGTH = 6
_MIN_SCRATCH_LENGTH = 12
_MIN_SPECK_COUNT = 3
_MIN_LOSSY_RINGING = 0.06


def find_foreground(intensity: np.ndarray, is_lossy: bool = False) -> np.ndarray | None:
    """Returns the foreground of a `(height, width)` mask, or None if it has no dark background.

    In a label mask, it is all pixels above the background. In a continuous mask (soft, resized
    or compressed), it is the pixels of at least half the maximum, and any fainter shapes.
    `intensity` is non-negative. Without `is_lossy`, only its values can show lossy compression.
    """
    minimum, maximum = float(intensity.min()), float(intensity.max())
    if not maximum or minimum > maximum / 10:
        return None
    if not is_lossy and is_label_mask(intensity):
        return intensity > minimum
    if not is_bimodal(intensity):
        return None
    foreground = intensity >= maximum / 2
    # Cropping saves seconds on a large mask with a small foreground.
    box = ndimage.find_objects((intensity > minimum).view("uint8"))[0]
    box = tuple(slice(max(axis.start - 8, 0), axis.stop + 8) for axis in box)
    foreground[box] |= _find_faint_shapes(intensity[box].astype("float32") / maximum, is_lossy)
    return foreground


def is_bimodal(intensity: np.ndarray) -> bool:
    """Returns whether some values are near 0, and most are near 0 or near the maximum."""
    maximum = float(intensity.max())
    dark = intensity <= maximum / 10
    return bool(maximum and dark.any() and np.mean(dark | (intensity >= 0.9 * maximum)) > 0.5)


def is_label_mask(intensity: np.ndarray) -> bool:
    """Returns whether `intensity` consists of constant regions with sharp boundaries."""
    values = np.unique(intensity).astype(float)
    maximum = values[-1]
    if values[0] == 0 and maximum <= _MAX_SMALL_LABEL and not (values % 1).any():
        return True
    if len(values) <= 2 or (len(values) == 3 and values[1] < 0.9 * maximum):
        return True
    step_count = unit_step_count = ramp_count = ripple_count = 0
    for lines in (intensity, intensity.T):
        rows, columns = np.nonzero(lines[:, 1:] != lines[:, :-1])
        before, value, after = (
            lines[rows, np.minimum(columns + offset, lines.shape[1] - 1)].astype(float)
            for offset in range(3)
        )
        step_count += len(rows)
        unit_step_count += int(np.count_nonzero(np.abs(value - before) == 1))
        ramp_count += int(np.count_nonzero((value - before) * (after - value) > 0))
        ripple_count += int(np.count_nonzero(np.minimum(before, value) > 0.9 * maximum))
    has_midtones = (np.abs(values / maximum - 0.5) < 0.25).any()
    is_compressed = ripple_count > 0 and not has_midtones
    is_wide_ramp = len(values) > 100 and unit_step_count > 0.9 * step_count
    return ramp_count < 0.05 * step_count and not (is_compressed or is_wide_ramp)


def _find_faint_shapes(intensity: np.ndarray, is_lossy: bool) -> np.ndarray:
    """Finds shapes below 0.5 in a continuous mask whose maximum is 1."""
    bright = intensity >= 0.5
    interior = ndimage.minimum_filter(bright, 3)
    background, noise = _estimate_background(intensity, ndimage.maximum_filter(bright, 17))
    intensity = np.maximum(intensity - background, 0)
    soft_edge = _estimate_soft_edge(intensity, ndimage.maximum_filter(interior, 3))
    if is_lossy:  # subsampled chroma bleeds two pixels past an edge
        soft_edge[ndimage.maximum_filter(bright, 5)] = 1
    faint = np.where(~bright & (intensity > np.maximum(soft_edge, noise)), intensity, 0)
    if not faint.any():
        return faint > 0

    # Only a pixel near a much brighter one can be ringing.
    local_maximum = ndimage.maximum_filter(intensity, 2 * _RINGING_RADIUS + 1)
    is_dominant = intensity >= local_maximum / 2
    ringing = max(
        _measure_specks(np.where(is_dominant | ndimage.maximum_filter(bright, 3), 0, faint)),
        _measure_ripples(intensity, interior),
        _MIN_LOSSY_RINGING if is_lossy else 0,
    )
    min_intensity = np.maximum(0.025 * local_maximum, 0.015)
    shapes = (faint > min_intensity) & (is_dominant | (faint > 2 * ringing))
    components, lengths = _label_components(faint > np.maximum(min_intensity, ringing))
    shapes |= (lengths >= _MIN_SCRATCH_LENGTH)[components]
    shapes &= faint >= ndimage.maximum_filter(np.where(soft_edge < 1, intensity, 0), 3) / 3
    # A shape that touches a blob continues through the blob's soft edge.
    closing = ndimage.minimum_filter(ndimage.maximum_filter(shapes | bright, 3), 3, mode="nearest")
    is_as_bright = intensity >= ndimage.maximum_filter(faint * shapes, 5) / 2
    shapes |= closing & ndimage.maximum_filter(shapes, 5) & is_as_bright
    if not (ringing or noise):  # constant regions are labels, however small their value
        is_constant = ndimage.minimum_filter(faint, 5) == ndimage.maximum_filter(intensity, 5)
        shapes |= ndimage.maximum_filter(is_constant & (faint > 0), 5)
    return shapes


def _estimate_background(intensity: np.ndarray, is_excluded: np.ndarray) -> tuple[float, float]:
    """Returns the background's value and an upper bound of its noise."""
    dark = intensity <= 0.1
    usable = dark & ~is_excluded
    pairs = usable[:, 1:] & usable[:, :-1]
    steps = np.abs(np.diff(intensity))[pairs]
    noise = 6 * float(np.quantile(steps, 0.7)) if steps.size else 0.0
    return float(np.quantile(intensity[dark], 0.5 if noise else 0.05)), noise


def _estimate_soft_edge(intensity: np.ndarray, blobs: np.ndarray) -> np.ndarray:
    """Bounds the falloff around `blobs`, from the typical intensity at each distance from them."""
    if not blobs.any():
        return np.zeros_like(intensity)
    distance = np.rint(ndimage.distance_transform_edt(~blobs)).astype("int32")
    bounds = [1.0, 1.0]  # an antialiased edge can leave any value next to a blob
    while bounds[-1] > 0 and (ring := intensity[distance == len(bounds)]).size:
        bounds.append(min(bounds[-1], 4 * float(np.quantile(ring, 0.4))))
    return np.array([*bounds, 0], "float32")[np.minimum(distance, len(bounds))]


def _measure_ripples(intensity: np.ndarray, interior: np.ndarray) -> float:
    """Returns the amplitude of ringing inside bright shapes, which equals that outside them."""
    dips = (ndimage.grey_closing(intensity, 5) - intensity)[interior]
    dips = dips[(dips > 0) & (dips < 0.2)]
    return float(np.quantile(dips, 0.9)) if len(dips) >= _MIN_SCRATCH_LENGTH else 0.0


def _measure_specks(faint: np.ndarray) -> float:
    """Returns the amplitude of ringing, which unlike a scratch leaves many isolated specks."""
    peaks = []
    for threshold in (0.0, 0.01, 0.02, 0.04, 0.08):
        components, lengths = _label_components(faint > threshold)
        is_speck = (components > 0) & (lengths <= _MAX_SPECK_LENGTH)[components]
        maxima = np.zeros(len(lengths), "float32")
        np.maximum.at(maxima, components[is_speck], faint[is_speck])
        peaks.append(maxima[maxima > 2.5 * threshold])
    peaks = [group for group in peaks if len(group) >= _MIN_SPECK_COUNT]
    return max((float(np.quantile(group, 0.9)) for group in peaks), default=0.0)


def _label_components(selected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the 8-connected components, and the larger dimension of each one's bounding box."""
    components, _ = ndimage.label(selected, np.ones((3, 3), bool))
    boxes = ndimage.find_objects(components)
    lengths = [max(axis.stop - axis.start for axis in box) for box in boxes]
    return components, np.array([0, *lengths])
