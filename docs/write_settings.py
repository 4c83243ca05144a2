"""Rewrites the tables of settings.md from the code. With --check, fails if they are outdated."""

import sys
from itertools import groupby
from pathlib import Path

from fedcvr_ray.cli.flags import shown_default
from fedcvr_ray.settings import DECLARED
from fedcvr_ray.strategies.recipes import BUILT_IN
from fedcvr_ray.study.resolver import resolve, unused_settings
from fedcvr_ray.study.sources import Sources
from fedcvr_ray.study.values import described

PAGE = Path(__file__).with_name("settings.md")
MARKER = "<!-- The rest of this page is written by docs/write_settings.py -->\n"
MECHANISMS = ("local", "central", "record", "secure")
BY_MECHANISM = (
    "model", "init", "client_optimizer", "client_lr", "local_epochs", "local_steps", "batch_size",
    "dropout", "clip", "bound", "sampling_rate", "weighting", "average_last",
)  # fmt: skip


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = [["-" if cell is None else str(cell) for cell in line] for line in lines]
    return f"\n## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in cells)


def reference():
    text = ""
    for group, members in groupby(DECLARED.values(), lambda each: each.metadata["group"]):
        rows = [
            [
                f"`{s.name}`",
                shown_default(s).replace("*", "\\*"),
                described(s.type),
                s.metadata["help"],
            ]
            for s in members
        ]
        text += table(group, ["Setting", "Default", "Values", "Meaning"], rows)

    def default(name, mechanism, strategy="fedcvr"):
        given = {"mechanism": mechanism, "sigma": 1, "strategy": strategy}
        values = resolve(given, Sources()).flat()
        return None if name in unused_settings(values) else values[name]

    rows = [[f"`{name}`", *(default(name, each) for each in MECHANISMS)] for name in BY_MECHANISM]
    text += table("Defaults by mechanism", ["Setting", *MECHANISMS], rows)
    others = ("server_lr", "beta1", "beta2", "tau", "mu", "client_optimizer", "client_lr")
    rows = [
        [f"`{strategy}`", *(default(name, "local", strategy) for name in others)]
        for strategy in BUILT_IN
    ]
    header = ["Strategy", *(f"`{name}`" for name in others)]
    return text + table("Defaults by strategy", header, rows)


if __name__ == "__main__":
    opening, _, tables = PAGE.read_text(encoding="utf-8").partition(MARKER)
    if "--check" not in sys.argv:
        PAGE.write_text(opening + MARKER + reference(), encoding="utf-8")
    elif tables != reference():
        sys.exit("docs/settings.md is outdated. Run `python docs/write_settings.py`.")
