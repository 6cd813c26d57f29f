"""The `kzoo` command."""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from kzoo.cli.parser import make_import_parser, make_parser
from kzoo.core.errors import ConfigError, KzooError
from kzoo.registry import import_families

_BROKEN_PIPE_STATUS = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # hides errors about a missing GPU
    for stream in (sys.stdout, sys.stderr):  # file names may be invalid in their encoding
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_error(f"warning: {message}")
            _run_command(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `kzoo list | head`
        # Python would report the error again when it flushes the stream on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE_STATUS
    except (KzooError, OSError) as error:
        _print_error(error)
        return 1
    except MemoryError as error:
        _print_error(f"Out of memory. {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _run_command(argv: Sequence[str]) -> None:
    for module_name in make_import_parser().parse_known_args(argv)[0].modules or ():
        _import_module(module_name)
    parser = make_parser()
    args, flags = parser.parse_known_args(argv)
    args.flags, args.argv = flags, argv
    if args.flags and not args.takes_fields:
        parser.error(f"unrecognized arguments: {' '.join(args.flags)}")
    args.action(args)


def _import_module(name: str) -> None:
    """Registers the families of a module that is installed or in the working directory."""
    if (directory := str(Path.cwd())) not in sys.path:
        sys.path.append(directory)
    error = ConfigError(
        "`--import` must name a module that is installed or in the working directory, without "
        f"`.py`. Received: {name!r}."
    )
    if not all(name.split(".")) or name.endswith(".py"):
        raise error
    try:
        import_families(name)
    except ModuleNotFoundError as cause:
        if f"{name}.".startswith(f"{cause.name}."):
            raise error from None
        raise  # an import inside the module failed, and the traceback locates it


def _print_error(message: object) -> None:
    with contextlib.suppress(OSError):
        print(f"kzoo: {message}", file=sys.stderr)
