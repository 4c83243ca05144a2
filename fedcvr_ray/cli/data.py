"""Check what is read from site files, or draft a schema for them."""

import argparse
import json
import sys
import textwrap
from pathlib import Path
from typing import Any

from fedcvr_ray.cli.flags import given_units
from fedcvr_ray.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    check = actions.add_parser("check", help="show what is read from each site")
    check.add_argument(
        "path",
        nargs="?",
        default="cardio5",
        help="a file, a folder with a file per site, cardio5 (the default), ist, flamby, synthetic",
    )
    check.add_argument(
        "--schema", help="a TOML file or a bundled schema (default: the data set's own, or cardio)"
    )
    check.add_argument(
        "--units",
        nargs="+",
        default=[],
        metavar="FEATURE=UNIT",
        help="one file's units, such as chol=mmol/L",
    )
    check.add_argument("--json", action="store_true", help="print one JSON object for each site")
    schema = actions.add_parser("schema", help="draft a schema from the rows")
    schema.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="files, or a folder")
    schema.add_argument("--label", help="the label's column (default: by name, else the last)")
    schema.add_argument(
        "--positive", nargs="+", default=[], metavar="VALUE", help="the label's positive values"
    )
    schema.add_argument(
        "--patient",
        metavar="COLUMN",
        help="the column that says which rows are one person (default: by name, if it repeats)",
    )
    schema.add_argument(
        "--public",
        action="store_true",
        help="state that the drafted codes and rounded centres and scales may be known to anyone; "
        "a privacy guarantee needs this, and does not cover them",
    )
    schema.add_argument("--out", type=Path, help="write to this new file, and not to the terminal")
    for action in (check, schema):
        action.add_argument("--site-column", help="the column that names each row's site")


def main(args: argparse.Namespace) -> int:
    (_check if args.action == "check" else _draft)(args)
    return 0


def _check(args: argparse.Namespace) -> None:
    from fedcvr_ray.datasets.loading import load_dataset
    from fedcvr_ray.datasets.reading.checks import patient_notes, site_summary

    sites = args.path
    if units := given_units(args):
        sites = {Path(args.path).stem: {"path": args.path, "units": units}}
    dataset = load_dataset(sites, args.schema, args.site_column)
    summaries = [site_summary(site, dataset.schema) for site in dataset.sites]
    if args.json:
        print(json.dumps(summaries, indent=2))
    else:
        print("\n\n".join(map(_described, summaries)))
    shown = {warning for summary in summaries for warning in summary["warnings"]}
    notes = [warning for warning in dataset.warnings if warning not in shown]
    notes += patient_notes(dataset)
    if not dataset.schema.public:
        notes.append("The schema is not marked public = true, so runs will have no guarantee.")
    for note in notes:
        print(note, file=sys.stderr)


def _described(summary: dict[str, Any]) -> str:
    gaps = [
        f"{name} {count:,}"
        for name, count in summary["missing"].items()
        if count and name not in summary["absent"]
    ]
    details = [
        ("patients", f"{summary['patients']:,}" if summary["patients"] else ""),
        ("gaps", ", ".join(gaps) or "none"),
        ("absent", ", ".join(summary["absent"])),
        ("ignored", ", ".join(summary["ignored"])),
        ("duplicates", f"{summary['duplicates']:,}" if summary["duplicates"] else ""),
        *(("warning", warning) for warning in summary["warnings"]),
    ]
    heading = "{site}: {rows:,} rows, {positives:,} positive ({prevalence:.1%})".format(**summary)
    lines = [
        textwrap.fill(text, 100, initial_indent=f"  {title:12}", subsequent_indent=" " * 14)
        for title, text in details
        if text
    ]
    return "\n".join([heading, *lines])


def _draft(args: argparse.Namespace) -> None:
    from fedcvr_ray.datasets.reading.drafting import draft_schema

    draft = draft_schema(
        args.paths, args.label, args.positive, args.site_column, args.public, args.patient
    )
    if args.out is None:
        print(draft.text, end="")
    else:
        try:
            with args.out.open("x", encoding="utf-8") as file:
                file.write(draft.text)
        except OSError as error:
            raise InputError(
                f"{args.out} cannot be written: {error.strerror}. Give --out a new file's path."
            ) from None
    print("\n".join(draft.notes), file=sys.stderr)
    if not args.public:
        print("For a privacy guarantee, read the draft and set public = true.", file=sys.stderr)
