"""Comparing samples with a reference set, under metric names that state the protocol."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from kzoo.core.errors import DataError
from kzoo.metrics.image_source import ImageSource, Range
from kzoo.metrics.networks import STANDARD_NETWORK, feature_network
from kzoo.metrics.pairwise import kernel_distance, precision_recall
from kzoo.metrics.statistics import MAX_FEATURES, Statistics, resolve_source, statistics_of

_NEIGHBOR_COUNT = 3


class Scores(dict[str, float]):
    """Metric values by name.

    Attributes:
        record: The metadata to report with them: the protocol, and each set's source and counts.
    """

    def __init__(self, scores: Mapping[str, float], record: dict[str, Any] | None = None) -> None:
        super().__init__(scores)
        self.record = dict(record or {})

    def get_means(self) -> dict[str, float]:
        return {name: x for name, x in self.items() if not name.startswith(("kid_std", "is_std"))}

    def to_json(self) -> str:
        """Returns the values and `record` as one line of JSON. NaN and infinity become null."""
        values = {name: x if math.isfinite(x) else None for name, x in self.items()}
        return json.dumps({"scores": values, **self.record}, default=str)


def compare(
    samples: Any,
    reference: Any,
    network: Any = STANDARD_NETWORK,
    *,
    value_range: Range | None = None,
    kept: int = MAX_FEATURES,
    assume_protocol: bool = False,
) -> Scores:
    """Returns FID, and where the inputs allow, KID, Inception Score, precision and recall.

    A metric's name contains the sample count, and the network if that is not the standard one:
    `fid_50k`, `fd_tv_in1k_2k`. The statistics of `reference` are cached on disk.

    Args:
        samples: A directory, `(count, height, width, channels)` images, a `.npy` or `.npz` file of
            images, a name such as `cifar10:test`, `Statistics`, or a statistics file.
        reference: The real images, in any format that `samples` accepts.
        network: Any value that `feature_network` accepts.
        value_range: The values of zero and of full intensity in arrays of any dtype. An 8-bit
            or binary set that this range cannot describe is read in its inferred range.
        kept: The maximum number of images per set for KID, precision and recall.
        assume_protocol: Whether to assume that a statistics file without a recorded protocol has
            the other set's protocol.

    Raises:
        DataError: The two sets' protocols differ, or one is unknown.
        WeightsError: The network's weights cannot be downloaded or read.
    """
    operands = [resolve_source(source, value_range) for source in (samples, reference)]
    if not all(isinstance(operand, Statistics) for operand in operands):
        network = feature_network(network)
    is_assumed = validate_same_protocol(operands, network, assume_protocol)
    reference_statistics = statistics_of(operands[1], network, kept=kept, cache=True)
    metrics = _compute_metrics(statistics_of(operands[0], network, kept=kept), reference_statistics)
    metrics.record["protocol_assumed"] = is_assumed
    return metrics


def validate_same_protocol(
    operands: Sequence[Statistics | ImageSource], network: Any, assume: bool
) -> bool:
    """Raises `DataError` if two sets' protocols differ. Returns whether one had to be assumed."""
    first, second = (
        operand.protocol if isinstance(operand, Statistics) else network.protocol
        for operand in operands
    )
    if first and second and first != second:
        field = next(field for field in first if first[field] != second.get(field))
        raise DataError(
            f"Both sets must have the same protocol. Received: {field} is {first[field]} for "
            f"{operands[0].source}, and {second.get(field)} for {operands[1].source}."
        )
    is_assumed = bool(first) != bool(second)
    if is_assumed and not assume:
        unknown = operands[1] if first else operands[0]
        raise DataError(
            f"{unknown.source} does not record its network and resize method. If they were "
            f"{(first or second or {})['network']} and TensorFlow 1's (as in TTUR and "
            "torch-fidelity, but not pytorch-fid), pass --assume-protocol or assume_protocol=True."
        )
    return is_assumed


def format_sample_count(count: int) -> str:
    """Returns the suffix of a metric's name, such as `50k`."""
    return str(count) if count % 1000 else f"{count // 1000}k"


def _compute_metrics(samples: Statistics, reference: Statistics) -> Scores:
    protocol = samples.protocol or reference.protocol
    network = protocol["network"] if protocol else None
    suffix = format_sample_count(samples.count) if samples.count else None

    def format_name(metric: str, always_show_network: bool = False) -> str:
        infix = network if always_show_network or network != STANDARD_NETWORK else None
        return "_".join(filter(None, [metric, infix, suffix]))

    frechet_name = format_name("fid" if network == STANDARD_NETWORK else "fd")
    metrics = {frechet_name: reference.gaussian.distance(samples.gaussian)}
    x, y = samples.features, reference.features
    if x is not None and y is not None and min(len(x), len(y)) >= 2:
        metrics[format_name("kid")], metrics[format_name("kid_std")] = kernel_distance(x, y)
    if samples.inception_score:
        metrics[format_name("is")], metrics[format_name("is_std")] = samples.inception_score
    if x is not None and y is not None and min(len(x), len(y)) > _NEIGHBOR_COUNT:
        precision, recall = precision_recall(x, y, _NEIGHBOR_COUNT)
        metrics[format_name("precision", always_show_network=True)] = precision
        metrics[format_name("recall", always_show_network=True)] = recall

    feature_count = len(reference.gaussian.mean)
    min_count = min(samples.count or math.inf, reference.count or math.inf)
    if min_count <= feature_count:
        warnings.warn(
            f"{min_count:,} images are too few for a covariance of {feature_count:,} features, so "
            "the Fréchet distance is strongly biased upwards. KID is unbiased.",
            stacklevel=3,
        )
    record = {"samples": _describe_set(samples), "reference": _describe_set(reference)}
    return Scores(metrics, {"protocol": protocol} | record)


def _describe_set(statistics: Statistics) -> dict[str, Any]:
    retained_count = 0 if statistics.features is None else len(statistics.features)
    return {"source": statistics.source, "count": statistics.count, "kept": retained_count}
