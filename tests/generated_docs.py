"""Generates the recipe and command pages: `python -m tests.generated_docs`."""

import argparse
import inspect
import re
from pathlib import Path

from kzoo.cli.parser import make_parser
from kzoo.registry import get_families

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- Written by `python -m tests.generated_docs`. -->"
FAMILY_TITLES = {
    "ebm": "Energy model",
    "axial": "Axial Transformer",
    "gqn": "Generative Query Network",
    "inpaint": "Zoom-to-Inpaint",
    "sparse": "Sparse training",
}


def format_recipes_page():
    lines = ["# Recipes", "", NOTICE, "", "`kzoo show NAME` prints every field of a recipe."]
    families = {family.name: family for family in get_families()}
    for name, title in FAMILY_TITLES.items():
        lines += [
            "",
            f"## [{title}]({name}.md)",
            "",
            "| recipe | description | batch size | steps |",
        ]
        lines.append("| --- | --- | --: | --: |")
        for function in families[name].recipes:
            train, summary = function().train, inspect.getdoc(function).split("\n")[0]
            cells = f"`{function.__name__}` | {summary} | {train.batch_size} | {train.steps:,}"
            lines.append(f"| {cells} |")
    return lines


def format_arguments(parser):
    rows = []
    for action in parser._actions[1:]:  # after --help
        if action.help in (None, argparse.SUPPRESS):
            continue
        metavar = action.metavar or action.dest.upper()
        tokens = list(action.option_strings)
        if action.nargs != 0:
            tokens += [metavar] if isinstance(metavar, str) else metavar
        rows.append(f"| `{' '.join(tokens)}` | {action.help % vars(action)} |")
    return ["", "| argument | description |", "| --- | --- |", *rows] if rows else []


def format_commands_page():
    parser = make_parser()
    (subparsers,) = (x for x in parser._actions if isinstance(x, argparse._SubParsersAction))
    lines = ["# Commands", "", NOTICE, *format_arguments(parser)]
    for name, subparser in subparsers.choices.items():
        lines += ["", f"## kzoo {name}", "", subparser.description, *format_arguments(subparser)]
        if subparser.epilog:
            lines += ["", re.sub(r"(--.*?)(,|\.$)", r"`\1`\2", subparser.epilog)]
    return lines


def pages():
    """Returns the text of each generated page, by path."""
    contents = {"recipes.md": format_recipes_page(), "commands.md": format_commands_page()}
    return {DOCS / name: "\n".join(lines) + "\n" for name, lines in contents.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
