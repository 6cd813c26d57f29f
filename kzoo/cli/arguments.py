"""Arguments that built-in commands and the families' commands have in common."""

from argparse import ArgumentParser

from kzoo.core.paths import expand_path


def add_run_arguments(parser: ArgumentParser) -> None:
    """Adds `RUN` and `--best`, the arguments of `load_run`."""
    parser.add_argument("run", type=expand_path, help="a run directory")
    add_flag(parser, "--best", "use the best checkpoint instead of the latest")


def add_output_arguments(
    parser: ArgumentParser, default: str | None, help: str = "the output file (%(default)s)"
) -> None:
    """Adds `--out` and `--overwrite`."""
    parser.add_argument("--out", type=expand_path, default=default, help=help)
    add_flag(parser, "--overwrite", "replace existing output")


def add_seed_argument(parser: ArgumentParser) -> None:
    """Adds `--seed`."""
    parser.add_argument("--seed", type=int, default=0, help="the random seed (%(default)s)")


def add_flag(parser: ArgumentParser, flag: str, help: str) -> None:
    """Adds a boolean option that defaults to false."""
    parser.add_argument(flag, action="store_true", help=help)
