"""Recognizing whether a checkpoint was saved by the same architecture, loss and optimizers."""

import dataclasses
import itertools
import json
import re
from typing import Any

import keras

from kzoo.core.keras_internals import flatten_layers, get_compile_arguments, list_graph_nodes
from kzoo.core.model import Model
from kzoo.core.optimizers import find_optimizers

# These do not affect training once the variables have been restored.
_IGNORED_KEYS = re.compile(
    r"name|seed|shape|batch_shape|build_input_shape|build_config|.*initializer"
    r"|module|registered_name|shared_object_id"
)


def describe_experiment(model: keras.Model) -> dict[str, Any]:
    """Returns the settings of `model` as JSON data, without generated names or seeds."""
    layers = [_describe_layer(layer) for layer in flatten_layers(model)]
    optimizers = [_describe_object(x) for x in find_optimizers(model)]
    arguments = get_compile_arguments(getattr(model, "network", model))
    losses = {key: arguments.get(key) for key in ("loss", "loss_weights")} if arguments else {}
    description = {"layer": layers, "optimizer": optimizers}
    for key, value in losses.items():  # the keys of a dict may be generated output names
        description[key] = _to_json_data(list(value.values()) if isinstance(value, dict) else value)
    return json.loads(json.dumps(description))


def find_difference(saved: Any, current: Any, path: str = "") -> str | None:
    """Describes the first difference between two descriptions, or returns None.

    A key that only one of them has is ignored, since a library upgrade may add keys.
    """
    if isinstance(saved, dict) and isinstance(current, dict):
        label = f" ({saved['class_name']})" if "class_name" in saved else ""
        items = [(f"{path}{label} {k}", saved[k], current[k]) for k in saved if k in current]
    elif isinstance(saved, list) and isinstance(current, list):
        pairs = itertools.zip_longest(saved, current, fillvalue="absent")
        items = [(f"{path} {index}", *pair) for index, pair in enumerate(pairs)]
    elif saved == current:
        return None
    else:
        saved, current = (_format_value(value) for value in (saved, current))
        return f"{path.strip()} is {saved} in the checkpoint and {current} now"
    differences = (find_difference(old, new, item_path) for item_path, old, new in items)
    return next(filter(None, differences), None)


def _format_value(value: Any) -> str:
    return str(value.get("class_name", "...")) if isinstance(value, dict) else repr(value)


def _describe_layer(layer: keras.Layer) -> dict[str, Any]:
    if isinstance(layer, Model):
        fields = dataclasses.asdict(layer.config)
        mutable: tuple[str, ...] = getattr(layer.config, "get_resume_mutable_fields", tuple)()
        settings = {name: value for name, value in fields.items() if name not in mutable}
        return {"class_name": type(layer).__name__, **_to_json_data(settings)}
    if isinstance(layer, keras.Function):
        return {"class_name": "Functional", "graph": _describe_graph(layer)}
    if isinstance(layer, keras.Sequential):
        return {"class_name": "Sequential"}
    return _describe_object(layer)


def _describe_graph(model: keras.Function) -> list[dict[str, Any]]:
    """Lists each call's operation and the indices of the calls that produce its inputs."""
    nodes = list_graph_nodes(model)
    indices = {id(node): index for index, node in enumerate(nodes)}
    graph = []
    for node in nodes:
        entry = {"class_name": type(node.operation).__name__}
        if not isinstance(node.operation, keras.Layer):
            entry = _describe_object(node.operation)
        inputs = [indices.get(id(parent)) for parent in node.parent_nodes]
        graph.append(entry | {"inputs": inputs, "arguments": _to_json_data(node.arguments.args)})
    return graph


def _describe_object(instance: Any) -> dict[str, Any]:
    try:
        config = instance.get_config()
    except NotImplementedError, TypeError, ValueError:  # a custom class need not be serializable
        config = {}
    return {"class_name": type(instance).__name__, **_to_json_data(config)}


def _to_json_data(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value if value == value else "nan"
    if isinstance(value, list | tuple):
        return [_to_json_data(item) for item in value]
    if not isinstance(value, dict):
        return getattr(value, "__name__", type(value).__name__)
    if value.get("class_name") in ("__lambda__", "Functional", "Sequential"):
        # Bytecode depends on line numbers, and layers are listed separately.
        return value["class_name"]
    keys = [key for key in value if isinstance(key, str) and not _IGNORED_KEYS.fullmatch(key)]
    return {key: _to_json_data(value[key]) for key in keys}
