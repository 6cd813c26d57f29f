"""Optimizers that Keras lacks, and optimizer settings that load on any backend."""

from collections.abc import Mapping
from typing import Any, Self

import keras
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.keras_internals import flatten_layers


@keras.saving.register_keras_serializable("kzoo")
class OptimizerGroup(keras.optimizers.Optimizer):
    """One optimizer for each variable group in `Model.parts`, presented to Keras as one optimizer.

    Example:
        `model.compile(OptimizerGroup(generator=Adam(1e-4), critic=Adam(4e-4)))`
    """

    def __init__(self, **members: keras.optimizers.Optimizer) -> None:
        super().__init__(learning_rate=0.0, name="group")
        self.members, self._order = dict(sorted(members.items())), tuple(members)

    @property
    def learning_rate(self) -> Tensor:
        """The first member's learning rate. Setting it preserves the ratios between members."""
        return self._list_unwrapped_members()[0].learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        old_rate = float(self.learning_rate)
        for member in self._list_unwrapped_members():
            ratio = float(member.learning_rate) / old_rate if old_rate else 1
            member.learning_rate = rate * ratio

    def _list_unwrapped_members(self) -> list[keras.optimizers.Optimizer]:
        members = (self.members[name] for name in self._order)
        return [getattr(member, "inner_optimizer", member) for member in members]

    def with_loss_scaling(self) -> Self:
        """Returns the group with a loss scale for each member, as float16 needs."""
        members = {name: self.members[name] for name in self._order}
        for name, member in members.items():
            if not isinstance(member, keras.optimizers.LossScaleOptimizer):
                members[name] = keras.optimizers.LossScaleOptimizer(member)
        return type(self)(**members)

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for member in self.members.values() for variable in member.variables]

    def build(self, variables: list[keras.Variable]) -> None:
        self.built = True  # the model builds each member on its variable group

    def save_own_variables(self, store: Any) -> None:
        """Does nothing: Keras saves each member separately."""

    def load_own_variables(self, store: Any) -> None:
        """Does nothing: Keras loads each member separately."""

    def get_config(self) -> dict[str, Any]:
        return {name: keras.optimizers.serialize(self.members[name]) for name in self._order}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{name: keras.optimizers.deserialize(x) for name, x in config.items()})


@keras.saving.register_keras_serializable("kzoo")
class HeavyBall(keras.optimizers.SGD):
    """SGD as in PyTorch and optax: `b ← momentum·b + g + weight_decay·θ`, `θ ← θ − rate·b`.

    Keras' SGD instead includes the learning rate in b and excludes the weight decay from it.
    """

    def _apply_weight_decay(self, variables: list[keras.Variable]) -> None:
        """Does nothing: `update_step` adds the weight decay to the gradient."""

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        if self.weight_decay and self._use_weight_decay(variable):
            gradient = gradient + self.weight_decay * variable
        if self.momentum:
            velocity = self.momentums[self._get_variable_index(variable)]
            gradient = self.momentum * velocity + gradient
            self.assign(velocity, gradient)
        self.assign_sub(variable, learning_rate * gradient)


@keras.saving.register_keras_serializable("kzoo")
class CorrectedAdam(keras.optimizers.Adam):
    """AdamW as in PyTorch and optax: epsilon is added after the bias correction."""

    epsilon: Any

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        epsilon, updates = self.epsilon, ops.cast(self.iterations + 1, "float32")
        self.epsilon = epsilon * ops.sqrt(1 - ops.power(self.beta_2, updates))
        try:
            super().update_step(gradient, variable, learning_rate)
        finally:
            self.epsilon = epsilon


def list_inner_optimizers(optimizer: Any) -> list[keras.optimizers.Optimizer]:
    """Lists the optimizers that make the updates, inside any group or loss scale wrapper."""
    if isinstance(optimizer, OptimizerGroup):
        members = list(optimizer.members.values())
    elif isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        members = [optimizer.inner_optimizer]
    elif not (members := list(getattr(optimizer, "optimizers", ()))):
        return [optimizer] if isinstance(optimizer, keras.optimizers.Optimizer) else []
    return [inner for member in members for inner in list_inner_optimizers(member)]


def find_optimizer_attributes(model: keras.Model) -> dict[str, keras.optimizers.Optimizer]:
    """Finds the optimizer attributes of `model` and its layers, by layer index and name."""
    found: dict[int, tuple[str, keras.optimizers.Optimizer]] = {}

    def visit(path: str, value: Any) -> None:
        if isinstance(value, keras.optimizers.Optimizer):
            found.setdefault(id(value), (path, value))
        elif isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                visit(f"{path}/{key}", item)

    visit("optimizer", getattr(model, "optimizer", None))
    for index, layer in enumerate(flatten_layers(model)):
        # On tensorflow, Keras also lists every attribute in `_self_…` trackers.
        names = (name for name in sorted(vars(layer)) if not name.startswith("_self_"))
        for name in names:
            visit(f"{index}/{name}", vars(layer)[name])
    return dict(found.values())


def find_optimizers(model: keras.Model) -> list[keras.optimizers.Optimizer]:
    """Lists every optimizer that updates `model`, that of `compile` first."""
    optimizers = find_optimizer_attributes(model).values()
    return list({id(x): x for o in optimizers for x in list_inner_optimizers(o)}.values())


def get_learning_rate(optimizer: keras.optimizers.Optimizer) -> float | None:
    """Returns the learning rate if it is a variable, and None if it follows a schedule."""
    rate = optimizer.learning_rate
    return float(rate.numpy()) if isinstance(rate, keras.Variable) else None
