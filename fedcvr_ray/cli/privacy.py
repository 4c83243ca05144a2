"""Turn sigma into epsilon, or epsilon into sigma, without training."""

import argparse
import math
import textwrap
from typing import TYPE_CHECKING

from fedcvr_ray.cli.guarantees import Row, add_json_and_settings, planned_runs, print_rows
from fedcvr_ray.privacy.statement import methods_paragraph

if TYPE_CHECKING:
    from fedcvr_ray.algorithm.run import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "fedcvr privacy --SETTING V... [--json] [--rdp]"
    add_json_and_settings(parser)
    parser.add_argument("--rdp", action="store_true", help="add Opacus's looser Rényi figure")


def main(args: argparse.Namespace) -> int:
    rows, paragraph, planned = [], "", planned_runs(args)
    for labels, run in planned:
        row = labels | _stated(run)
        if args.rdp:
            ledger = run.guarantee.ledger
            row["epsilon_rdp"] = ledger.rdp_epsilon() if ledger else math.inf
        note = {"privacy_note": run.guarantee.note}
        paragraph = methods_paragraph(run.settings.flat() | run.guarantee.columns())
        rows.append(row | note | {"paragraph": paragraph} if args.json else row)
    print_rows(rows, as_json=args.json)
    if not args.json:
        notes = dict.fromkeys(run.guarantee.note for _, run in planned)
        for text in [paragraph] if len(rows) == 1 else filter(None, notes):
            print("\n" + textwrap.fill(text, 100))
    return 0


def _stated(run: "Run") -> Row:
    guarantee = run.guarantee
    names = ("sigma", "epsilon", "epsilon_patient", "delta")
    return {name: getattr(guarantee, name) for name in names} | {"privacy_unit": guarantee.unit}
