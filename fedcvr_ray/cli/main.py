"""The `fedcvr` command: picks a subcommand, and turns errors into messages and exit statuses."""

import argparse
import gc
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from fedcvr_ray.cli.flags import add_further_flags
from fedcvr_ray.cli.interruption import interruptible
from fedcvr_ray.errors import FedCVRError, InputError
from fedcvr_ray.version import __version__

COMMANDS = ("tune", "report", "sync", "privacy", "audit", "data", "export", "predict")
FAILED, BAD_INPUT = 1, 2


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Without the usage line, which for `tune` would bury the message."""
        raise InputError(f"{message}. See `{self.prog} --help`.")


def build_parser(words: Sequence[str]) -> Parser:
    """Loads only the command that `words` name, if they name one."""
    parser = Parser(prog="fedcvr", description="Simulate private federated learning on Ray.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in words[:1] if words[0] in COMMANDS else COMMANDS:
        module = import_module(f"fedcvr_ray.cli.{name}")
        command = subparsers.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        add_further_flags(command, words)
        command.set_defaults(main=module.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    gc.set_threshold(50_000)  # Imports and plans make many objects, and little garbage.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every locale can print ε.
    try:
        with interruptible():
            args = build_parser(words).parse_args(words)
            return int(args.main(args))
    except FedCVRError as error:
        print(f"Error: {error}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except BrokenPipeError:
        sys.stdout = None  # The reader has gone, as `head` does; Python must not flush to it.
        return FAILED
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(f"Error: {place}{error.strerror or error}. Mend that, and retry.", file=sys.stderr)
        return FAILED
