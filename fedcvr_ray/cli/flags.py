"""Flags that commands share: one for each setting, made from its declaration, and `--units`."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import Field
from typing import Any

from fedcvr_ray.errors import InputError
from fedcvr_ray.settings import DECLARED
from fedcvr_ray.study.defaults import BY_MECHANISM, PRIVATE_LINEAR


class _Collect(argparse.Action):
    def __call__(self, _parser: Any, args: Any, values: Any, _option: Any = None) -> None:
        _add(args, self.dest, values)


def _add(args: argparse.Namespace, name: str, values: Sequence[str]) -> None:
    """A repeated flag adds to its list, and a bare one means true."""
    args.settings = args.settings | {name: [*args.settings.get(name, []), *(values or ["true"])]}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def shown_default(declared: Field[Any]) -> str:
    text = declared.metadata["shown"] or str(declared.default).lower()
    differs = any(
        declared.name in defaults for defaults in (*BY_MECHANISM.values(), PRIVATE_LINEAR)
    )
    return text + "*" * (differs or declared.name == "server_lr")


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(settings={})
    parser.epilog = (
        "Several values after a setting sweep it. A default marked * differs under the central, "
        "record and secure mechanisms. none unsets an optional setting."
    )
    groups: dict[str, Any] = {}
    for name, declared in DECLARED.items():
        title = declared.metadata["group"]
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        words = [word for word in getattr(declared.type, "__args__", ()) if isinstance(word, str)]
        choices = f": {', '.join(words)}" if words else ""
        groups[title].add_argument(
            flag(name),
            action=_Collect,
            dest=name,
            nargs="*" if declared.type in (bool, bool | None) else "+",
            default=argparse.SUPPRESS,
            metavar="V",
            help=f"{declared.metadata['help']}{choices} (default: {shown_default(declared)})",
        )


def add_further_flags(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    """Takes unknown flags as settings. A user's strategy may declare them; the study checks."""
    if parser.get_default("settings") is None:
        return
    for option in {word.partition("=")[0] for word in words if word.startswith("--")} - {"--"}:
        name = option[2:].replace("-", "_")
        with suppress(argparse.ArgumentError):  # argparse refuses a flag that it already has.
            parser.add_argument(
                option,
                action=_Collect,
                dest=name,
                nargs="*",
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
            )


def given_units(args: argparse.Namespace) -> dict[str, str]:
    if not all("=" in given for given in args.units):
        raise InputError("--units takes COLUMN=UNIT, such as chol=mmol/L.")
    return dict(given.split("=", 1) for given in args.units)


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    return dict(args.settings)
