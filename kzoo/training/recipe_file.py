"""Writing recipes as YAML, and reading them within limits on size, nesting and aliases."""

import io
import json
import re
import typing
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, RoundTripRepresenter, YAMLError, events, nodes

from kzoo.core import config
from kzoo.core.errors import ConfigError
from kzoo.training.recipe import Recipe

MAX_BYTES = 100_000
MAX_DEPTH = 16
MAX_VALUES = 10_000
"""The number of values in a file, with its aliases expanded."""

_TAG_PREFIX = "tag:yaml.org,2002:"
# YAML allows tabs wherever they do not indent, but the parser does not.
_QUOTED_OR_SEPARATING_TABS = re.compile(
    r"""(?P<quoted>"(?:\\.|[^"\\\n])*"|'[^'\n]*')"""
    r"|(?<=[:,\[])[ \t]+"
    r"|(?<![ \t])[ \t]+(?=[#\r\n]|\Z)"
)


class _Representer(RoundTripRepresenter):
    """Writes lists on one line, and None as `null`."""


_Representer.add_representer(
    list, lambda self, items: self.represent_sequence("tag:yaml.org,2002:seq", items, True)
)
_Representer.add_representer(
    type(None), lambda self, _: self.represent_scalar("tag:yaml.org,2002:null", "null")
)


def deserialize_recipe(serialized: object) -> Recipe:
    """Inverts `serialize_config`. A field that has a default may be omitted."""
    if not isinstance(serialized, dict):
        raise ConfigError("A recipe must be a mapping. `kzoo show digits_ebm` prints an example.")
    return Recipe.from_dict(serialized)


def format_recipe(recipe: Recipe) -> str:
    """Returns `recipe` as YAML text."""
    yaml, text = YAML(), io.StringIO()
    yaml.Representer = _Representer
    yaml.width = 4096
    yaml.dump(config.serialize_config(recipe), text)
    return text.getvalue()


def read_recipe(path: Path) -> Recipe:
    """Reads a recipe file, in UTF-8, 16 or 32. Raises `ConfigError` if unreadable or invalid."""
    try:
        with path.open("rb") as file:
            return deserialize_recipe(_parse_yaml(file.read(MAX_BYTES + 1)))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _parse_yaml(content: bytes) -> Any:
    if len(content) > MAX_BYTES:
        raise ConfigError(f"A recipe file may have at most {MAX_BYTES // 1000} kB.")
    try:
        text = content.decode(json.detect_encoding(content))
        text = _QUOTED_OR_SEPARATING_TABS.sub(lambda match: match["quoted"] or " ", text)
        _validate_structure(text)
        yaml = YAML(typ="safe", pure=True)
        if (root := yaml.compose(text)) is None:
            return None
        _retag_as_text(root, Recipe)
        return yaml.constructor.construct_document(root)
    except ConfigError:
        raise
    # An explicit tag such as `!!int` on another value fails in the YAML constructor.
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, AttributeError) as error:
        raise ConfigError(
            "The file is not valid YAML. Save it as UTF-8, indent with spaces, and leave a space "
            f"after each colon.\n{str(error).split('To suppress')[0].strip()}"
        ) from None


def _validate_structure(text: str) -> None:
    """Measures the document from its events, without expanding any alias."""
    anchored: dict[str, tuple[int, int]] = {}  # each anchor's value count and depth
    open_collections: list[tuple[str, int, list[int]]] = []
    count = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        depth = 0
        if isinstance(event, events.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in open_collections):
                raise ConfigError(f"The alias *{event.anchor} contains itself.")
            size, depth = anchored.get(event.anchor, (1, 0))
            count += size
        elif isinstance(event, events.ScalarEvent):
            count += 1
        elif isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, count, [0]))
            count += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start, child_depths = open_collections.pop()
            depth = 1 + max(child_depths)
            anchored[anchor] = count - start, depth
        if open_collections:
            open_collections[-1][2].append(depth)
        line = event.start_mark.line + 1
        if len(open_collections) + depth > MAX_DEPTH:
            raise ConfigError(f"Line {line} nests values more than {MAX_DEPTH} deep.")
        if count > MAX_VALUES:
            raise ConfigError(f"Line {line} exceeds {MAX_VALUES:,} values, with aliases expanded.")


def _retag_as_text(node: nodes.Node, hint: Any) -> None:
    """Retags as strings the scalars whose implicit YAML type would alter their text.

    `source: 007` and `source: 2024-01-15` name directories, and `steps: 10.000` is not 10.
    """
    if isinstance(node, nodes.MappingNode) and config.is_config_class(hint):
        children = {key.value: x for key, x in node.value if isinstance(key, nodes.ScalarNode)}
        if hint is config.ModelConfig and isinstance(children.get("type"), nodes.ScalarNode):
            hint = config.ModelConfig.named(children["type"].value)
        for name, field_hint in config.get_field_hints(hint).items():
            if name in children:
                _retag_as_text(children[name], field_hint)
    elif isinstance(node, nodes.SequenceNode):
        for child in node.value:
            _retag_as_text(child, hint)
    elif isinstance(node, nodes.ScalarNode):
        tag, types = str(node.tag).removeprefix(_TAG_PREFIX), _list_types(hint)
        is_text_field = str in types and not {int, float, bool} & types
        is_ambiguous = int in types and config.DOTTED_THOUSANDS.fullmatch(node.value)
        is_retagged = is_text_field or is_ambiguous or tag == "timestamp"
        if is_retagged and tag in ("int", "float", "bool", "timestamp"):
            node.tag = f"{_TAG_PREFIX}str"


def _list_types(hint: Any) -> set[Any]:
    """Returns the classes that appear anywhere in a type hint."""
    arguments = typing.get_args(hint)
    return {hint} if isinstance(hint, type) else set().union(*map(_list_types, arguments))
