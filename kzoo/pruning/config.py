"""The target sparsity, its scope and its schedule."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from kzoo.core.config import Config, Fraction, PositiveCount
from kzoo.core.errors import ConfigError


def _to_layer_names(value: Any) -> Any:
    items = value if isinstance(value, list | tuple | set) else [value]
    return tuple(getattr(item, "name", item) for item in items)


class Sparsity(Config):
    """The options common to `Sparse`, `Pruning` and `prune`."""

    sparsity: Fraction | tuple[Fraction, ...] = 0.95
    """The fraction of kernel weights to prune. With `scope="layerwise"`, may be one per kernel."""
    scope: Literal["global", "layerwise", "n_m"] = "global"
    """Whether to rank weights over all kernels, per kernel, or in groups along the input axis."""
    n_m: tuple[PositiveCount, PositiveCount] = (2, 4)
    """With `scope="n_m"`, N of every M weights are retained, which determines the sparsity."""
    exclude: Annotated[tuple[str, ...], BeforeValidator(_to_layer_names)] = ()
    """The layers to leave dense, including their sublayers: names, or patterns with `*`."""
    sparsity_schedule: Literal["constant", "linear", "cosine", "cubic"] = "cubic"
    """The ramp of gradual pruning from 0 to `sparsity`. N:M rises by one weight per group."""
    schedule_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The fraction of the training steps after which gradual pruning reaches `sparsity`."""
    tuning_examples: PositiveCount | None = 10_000
    """The number of training examples for batch norm recalibration. None uses one epoch."""
    tuning_rule: Literal["average", "moving"] = "average"
    """How recalibration combines batch statistics: their mean, or each layer's EMA from 0."""

    def check(self) -> None:
        is_valid = self.scope == "layerwise" or not isinstance(self.sparsity, tuple)
        self._require(is_valid, "scope", "be 'layerwise' when `sparsity` is a list")
        self._require(self.n_m[0] <= self.n_m[1], "n_m", "have N ≤ M")

    def _require(self, is_met: bool, name: str, requirement: str) -> None:
        if not is_met:
            value = getattr(self, name)
            raise ConfigError(f"`{name}` must {requirement}. Received: {name}={value!r}.")

    def override(self, changes: Mapping[str, Any]) -> Self:
        """Returns a copy with `changes` applied, in which `n_m` implies `scope="n_m"`.

        Raises:
            ConfigError: `n_m` conflicts with `scope` or `sparsity`.
        """
        config = super().override({"scope": "n_m", **changes} if "n_m" in changes else changes)
        if "n_m" in changes:
            config._require(config.scope == "n_m", "scope", "be 'n_m' when `n_m` is passed")
        implied = 1 - config.n_m[0] / config.n_m[1]
        is_conflicting = isinstance(config.sparsity, tuple) or abs(config.sparsity - implied) > 1e-6
        if config.scope == "n_m" and "sparsity" in changes:
            requirement = f"be omitted, or equal the {implied:g} that n_m={config.n_m} implies"
            config._require(not is_conflicting, "sparsity", requirement)
        return config

    @classmethod
    def of(cls, sparsity: Any, options: dict[str, Any]) -> Self:
        """Builds the config from `sparsity` and the other fields in `options`.

        `sparsity` may be None if `options` contains `n_m`, which implies `scope="n_m"`.
        """
        if sparsity is not None:
            options = {"sparsity": sparsity, **options}
        elif options.get("scope") != "n_m" and "n_m" not in options:
            raise ConfigError("Pass `sparsity`, such as 0.9, or `n_m`, such as (2, 4).")
        return cls().override(options)
