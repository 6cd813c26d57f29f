"""The argument parser: the built-in commands, and those of the registered families."""

import argparse
from argparse import ArgumentParser
from collections.abc import Iterator

from kzoo.cli import commands
from kzoo.cli.arguments import add_flag, add_output_arguments, add_run_arguments, add_seed_argument
from kzoo.core.errors import ConfigError
from kzoo.core.paths import expand_path
from kzoo.registry import Command, get_families
from kzoo.training.watch import IDLE_TIMEOUT_SECONDS

_RECIPE_FIELDS = "--train.steps 1000, --model.width_multipliers 1 2 2, --optimizer.clip_norm null"
_EVALUATION_FIELDS = "--monitor.fid_samples 50000, --monitor.samples 0, --data.source images/"


def make_import_parser() -> ArgumentParser:
    """Returns the parser of `--import`, which is parsed before the commands are known."""
    parser = ArgumentParser(prog="kzoo", add_help=False, allow_abbrev=False)
    help = "import a module that defines a model family; repeatable, valid with every command"
    parser.add_argument("--import", dest="modules", action="append", metavar="MODULE", help=help)
    return parser


def make_parser() -> ArgumentParser:
    """Returns the parser of all commands."""
    parser = ArgumentParser(prog="kzoo", parents=[make_import_parser()], allow_abbrev=False)
    parser.description = "Train and use research models, on the backend in KERAS_BACKEND."
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    family_commands = [command for family in get_families() for command in family.commands]
    for command in [*_list_builtin_commands(), *family_commands]:
        if command.name in subparsers.choices:
            raise ConfigError(
                f"Duplicate command name {command.name!r}: {command.action.__module__} redefines "
                "a built-in command. Rename it."
            )
        subparser = subparsers.add_parser(
            command.name,
            help=(command.action.__doc__ or "").partition("\n")[0].replace("%", "%%"),
            description=command.action.__doc__,
            allow_abbrev=False,
        )
        if examples := command.field_examples:
            subparser.epilog = f"Each field in `kzoo show` is a flag, at the end: {examples}."
        subparser.set_defaults(action=command.action, takes_fields=bool(examples))
        subparser.add_argument("--import", help=argparse.SUPPRESS)
        if command.add_arguments:
            command.add_arguments(subparser)
    return parser


def _list_builtin_commands() -> Iterator[Command]:
    for name, action, add_arguments, fields in [
        ("list", commands.list_recipes, None, None),
        ("show", commands.show_recipe, _add_recipe_argument, _RECIPE_FIELDS),
        ("train", commands.train_recipe, _add_train_arguments, _RECIPE_FIELDS),
        ("bench", commands.benchmark_recipe, _add_bench_arguments, _RECIPE_FIELDS),
        ("evaluate", commands.evaluate_run, _add_evaluate_arguments, _EVALUATION_FIELDS),
        ("sample", commands.sample_images, _add_sample_arguments, None),
        ("export", commands.export_model, _add_export_arguments, None),
        ("fid", commands.compare_images, _add_fid_arguments, None),
        ("runs", commands.list_runs, _add_runs_arguments, None),
    ]:
        yield Command(name=name, action=action, add_arguments=add_arguments, field_examples=fields)


def _add_recipe_argument(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", help="a name from `kzoo list`, a recipe file, or a run directory")


def _add_train_arguments(parser: ArgumentParser) -> None:
    _add_recipe_argument(parser)
    parser.add_argument("--out", help="the run directory (by default, in runs/)")


def _add_bench_arguments(parser: ArgumentParser) -> None:
    _add_recipe_argument(parser)
    add_flag(parser, "--json", "print one JSON object")


def _add_evaluate_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    add_flag(parser, "--raw", "use the raw weights instead of their EMA")
    add_flag(parser, "--json", "print one JSON object for each checkpoint")
    add_flag(parser, "--watch", "evaluate each new checkpoint until training ends")
    help = f"the timeout of --watch (none while the run trains, else {IDLE_TIMEOUT_SECONDS})"
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help=help)
    parser.add_argument("--out", type=expand_path, help="the output directory (RUN/evaluation)")


def _add_sample_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    add_output_arguments(parser, "samples.png")
    parser.add_argument("-n", type=int, default=64, help="the number of images (%(default)s)")
    add_seed_argument(parser)
    parser.add_argument("--temperature", type=float, help="an Axial Transformer's temperature (1)")
    add_flag(parser, "--levels", "show up to 8 samples of an energy model at every noise level")


def _add_export_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    add_output_arguments(parser, "model.keras")


def _add_fid_arguments(parser: ArgumentParser) -> None:
    samples_help = "a directory, a file of statistics or images, or a name like cifar10:test"
    parser.add_argument("samples", help=samples_help)
    parser.add_argument("reference", nargs="?", help="the real images, specified like SAMPLES")
    network_help = "inception (the standard), tv_in1k, a file of their weights, or a .keras file"
    parser.add_argument("--network", default="inception", help=network_help)
    range_help = "the values of zero and full intensity in arrays of any dtype"
    parser.add_argument("--range", type=float, nargs=2, metavar=("MIN", "MAX"), help=range_help)
    kept_help = "the maximum image count for KID, precision and recall"
    parser.add_argument("--kept", type=int, metavar="N", help=kept_help)
    add_flag(parser, "--assume-protocol", "give a file that records no protocol the other set's")
    add_flag(parser, "--json", "print one JSON object")
    add_output_arguments(parser, None, "a .npz file for the statistics of SAMPLES")


def _add_runs_arguments(parser: ArgumentParser) -> None:
    help = "the directory to search (%(default)s)"
    parser.add_argument("directory", type=expand_path, nargs="?", default="runs", help=help)
