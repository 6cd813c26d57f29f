"""Frozen, validated configuration classes. This module does not import Keras."""

import contextlib
import dataclasses
import difflib
import functools
import os
import re
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self, dataclass_transform

import numpy as np
import pydantic
import pydantic_core

from kzoo import registry
from kzoo.core.errors import ConfigError

Count = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
PositiveCount = Annotated[int, pydantic.Field(ge=1, lt=2**31)]
BlockCount = Annotated[int, pydantic.Field(ge=0, le=256)]
PositiveBlockCount = Annotated[int, pydantic.Field(ge=1, le=256)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Positive = Annotated[float, pydantic.Field(gt=0)]
Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]
StageChanges = dict[str, tuple[float, dict[str, Any]]]
DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Config:
    """Subclasses become frozen, keyword-only dataclasses, validated against their annotations."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for name, hint in get_field_hints(type(self)).items():  # type: ignore[arg-type]
            object.__setattr__(self, name, _validate_field(name, hint, getattr(self, name)))
        self.check()

    def check(self) -> None:
        """Raises a `ConfigError` that names the field, if the fields are inconsistent."""

    def flatten(self) -> dict[str, Any]:
        """Returns every value by its dotted name, such as `train.steps`."""
        flat: dict[str, Any] = {}
        for name in self.__dataclass_fields__:
            value = getattr(self, name)
            if isinstance(value, Config):
                flat |= {f"{name}.{key}": inner for key, inner in value.flatten().items()}
            else:
                flat[name] = value
        return flat

    def override(self, changes: Mapping[str, Any]) -> Self:
        """Returns a copy with some values replaced.

        Args:
            changes: New values by dotted name, such as `{"train.steps": 1000}`.

        Raises:
            ConfigError: A name is unknown or a value is invalid.
        """
        values: dict[str, Any] = {}
        nested_overrides: dict[str, dict[str, Any]] = {}
        for path, value in changes.items():
            if path not in self.__dataclass_fields__ and path not in self.flatten():
                raise make_unknown_name_error("field", path, self.flatten())
            name, _, subpath = path.partition(".")
            if subpath:
                nested_overrides.setdefault(name, {})[subpath] = value
            else:
                values[name] = value
        for name, overrides in nested_overrides.items():
            section = values.get(name, getattr(self, name))
            with _qualify_field_names(type(section), f"{name}."):
                values[name] = section.override(overrides)
        return dataclasses.replace(self, **values)

    @classmethod
    def from_dict(cls, values: Any, prefix: str = "") -> Self:
        """Inverts `serialize_config`. Error messages put `prefix` before field names."""
        if not isinstance(values, Mapping):
            section = prefix.rstrip(".") or "values"
            raise ConfigError(
                f"`{section}` must be a mapping of fields. Received: {section}={values!r}."
            )
        fields, hints = cls.__dataclass_fields__, get_field_hints(cls)  # type: ignore[arg-type]
        arguments = {}
        for name, value in values.items():
            if name not in fields:
                known = [prefix + key for key in fields]
                raise make_unknown_name_error("field", f"{prefix}{name}", known)
            arguments[name] = _deserialize_field(hints.get(name), value, f"{prefix}{name}.")
        for name, field in fields.items():
            has_default = (field.default, field.default_factory) != (dataclasses.MISSING,) * 2
            if name not in values and not has_default:
                raise ConfigError(f"`{prefix}{name}` is missing, and has no default.")
        with _qualify_field_names(cls, prefix):
            return cls(**arguments)


class ModelConfig(Config):
    """The hyperparameters of a family's model. A saved recipe stores the subclass's name."""

    takes_photos: ClassVar[bool] = False
    """Whether images are loaded at full resolution, for `prepare_data` to crop."""

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The `(height, width, channels)` to which input images are resized and cropped."""
        raise NotImplementedError

    @property
    def class_count(self) -> int:
        """The number of classes that the model predicts, or 0 if it is not a classifier."""
        return 0

    def estimate_parameter_count(self) -> int:
        """Estimates the parameter count without building the model. 0 skips the size limits."""
        return 0

    def stage_changes(self, source: Any, rate: float) -> StageChanges:
        """Maps each stage's name to its relative number of steps and its recipe overrides.

        Each stage continues from the previous stage's weights, with a new optimizer.

        Args:
            source: The recipe's `data.source`.
            rate: The recipe's `optimizer.learning_rate`.
        """
        return {"all": (1, {})}

    def list_initial_runs(self) -> tuple[str, ...]:
        """Returns the directories of the runs whose models are passed to `Model.start_from`."""
        return ()

    def resolved(self) -> Self:
        """Returns an equivalent config in which every path is absolute."""
        return self

    def get_resume_mutable_fields(self) -> tuple[str, ...]:
        """Returns the fields that do not affect training, which a resumed run may change."""
        return ()

    def for_steps(self, steps: int) -> Self:
        """Returns the config with its schedules scaled to a run of `steps` steps."""
        return self

    def read_data(self, data: Any) -> Any:
        """Loads a recipe's `data` as a `Dataset`, or returns None for the default image loader."""

    def prepare_data(self, dataset: Any, seed: int) -> Any:
        """Returns `dataset` prepared for the model, or raises `DataError` if it is unsupported."""
        return dataset

    def random_batch(self, size: int) -> tuple[Any, ...]:
        """Returns a synthetic training batch of `size` examples, for benchmarks."""
        return (np.random.default_rng(0).integers(0, 256, (size, *self.image_shape), "uint8"),)

    def build(self, **kwargs: Any) -> Any:
        """Builds the model of this config's `Family`. `kwargs` are those of `Model`."""
        return registry.find_family(type(self)).load_model_class()(self, **kwargs)

    @classmethod
    def named(cls, name: str) -> type["ModelConfig"]:
        """Returns the installed or already imported subclass called `name`.

        `name` is never imported. A class that was redefined resolves to its last definition.
        """
        registry.get_families()  # imports the installed families' configs
        subclasses, pending = {}, cls.__subclasses__()
        while pending:
            subclass = pending.pop(0)
            subclasses[registry.get_import_path(subclass)] = subclass
            pending += subclass.__subclasses__()
        paths = [path for path, subclass in subclasses.items() if subclass.__name__ == name]
        if not paths:
            known = [subclass.__name__ for subclass in subclasses.values()]
            raise ConfigError(
                f"{make_unknown_name_error('model type', name, known)} For a custom family, "
                "install its package or import its module (`--import MODULE`)."
            )
        if len(paths) > 1:
            raise ConfigError(
                f"Duplicate config class name {name!r}: {' and '.join(paths)}. Rename one."
            )
        return subclasses[paths[0]]


class PictureModelConfig(ModelConfig):
    """The config of an image model that supports any image size."""

    image_size: PositiveCount | tuple[PositiveCount, PositiveCount]
    """The size of square images in pixels, or `(height, width)`."""
    image_channels: PositiveCount = 3
    """The number of channels: 1 for grayscale, 3 for RGB. Array sources may have any number."""

    @property
    def image_shape(self) -> tuple[int, int, int]:
        size = self.image_size
        height, width = (size, size) if isinstance(size, int) else size
        return height, width, self.image_channels


def serialize_config(value: Any) -> Any:
    """Converts a config to dicts, lists and scalars. Arrays become their fingerprint."""
    if isinstance(value, Config):
        serialized = {"type": type(value).__name__} if isinstance(value, ModelConfig) else {}
        names = [field.name for field in dataclasses.fields(value)]
        return serialized | {name: serialize_config(getattr(value, name)) for name in names}
    if isinstance(value, tuple | list):
        return [serialize_config(element) for element in value]
    if dataclasses.is_dataclass(value):
        return repr(value)
    if type(value) is str:  # pydantic rejects the surrogates of file names that are not UTF-8
        return value
    return pydantic_core.to_jsonable_python(value, fallback=repr)


def make_unknown_name_error(category: str, name: object, known: Iterable[str]) -> ConfigError:
    """Returns the error for a `name` that is not in `known`, suggesting the closest match."""

    def compute_similarity(candidate: str) -> float:
        pairs = [(str(name), candidate), (str(name).split(".")[-1], candidate.split(".")[-1])]
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    closest = max(known, key=compute_similarity)
    return ConfigError(f"Unknown {category} {name!r}. Did you mean {closest!r}?")


@functools.cache
def get_field_hints(cls: Any) -> dict[str, Any]:
    """Returns the type hint of each field of the config class `cls`."""
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def is_config_class(hint: object) -> typing.TypeGuard[type[Config]]:
    """Returns whether a field's type hint is a nested config."""
    return isinstance(hint, type) and issubclass(hint, Config)


def _deserialize_field(hint: object, value: Any, prefix: str) -> Any:
    if not is_config_class(hint) or isinstance(value, Config):
        return value
    if hint is ModelConfig and isinstance(value, Mapping):
        value = dict(value)
        return ModelConfig.named(str(value.pop("type", ""))).from_dict(value, prefix)
    return hint.from_dict(value, prefix)


@contextlib.contextmanager
def _qualify_field_names(cls: type, prefix: str) -> Iterator[None]:
    """Puts `prefix` before the fields of `cls` that a `ConfigError` names."""
    try:
        yield
    except ConfigError as error:
        names = "|".join(getattr(cls, "__dataclass_fields__", ()))
        pattern = rf"^(?:{names})\b|(?<=`)(?:{names})(?=[`.=])|(?<= )(?:{names})(?=[\w.]*=)\b"
        raise ConfigError(re.sub(pattern, lambda match: prefix + match[0], str(error))) from None


@functools.cache
def _get_type_adapter(hint: Any) -> pydantic.TypeAdapter[Any]:
    options = pydantic.ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(hint, config=options)


def _is_ambiguous_integer(value: Any, parsed: Any) -> bool:
    """Returns whether text such as `10.000` was parsed as the integer 10."""
    if isinstance(value, list | tuple) and isinstance(parsed, tuple):
        return any(map(_is_ambiguous_integer, value, parsed, strict=True))
    return type(parsed) is int and bool(DOTTED_THOUSANDS.fullmatch(str(value)))


def _validate_field(name: str, hint: Any, value: Any) -> Any:
    """Returns `value` converted to the type `hint`, or raises `ConfigError`."""
    if is_config_class(hint):
        if isinstance(value, hint):
            return value
        requirement = f"must be a {hint.__name__}. To change one field, name `{name}.FIELD`"
    elif isinstance(value, bool) and hint is not bool:
        requirement = "must not be a boolean"
    else:
        if hint is str and isinstance(value, os.PathLike):
            value = os.fspath(value)
        try:
            parsed = _get_type_adapter(hint).validate_python(value)
            if not _is_ambiguous_integer(value, parsed):
                return parsed
            requirement = "is ambiguous, as the dot may separate thousands. Write only digits"
        except pydantic.ValidationError as error:
            message = error.errors()[0]["msg"].removeprefix("Value error, ").rstrip(".")
            requirement, count = re.subn(r"^(\w+ )?(should|must) ", "must ", message)
            if not count:
                requirement = f"is invalid: {message}"
    received = repr(value) if len(repr(value)) < 80 else f"<{type(value).__name__}>"
    raise ConfigError(f"`{name}` {requirement}. Received: {name}={received}.")
