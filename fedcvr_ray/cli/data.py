"""Check what is read from site files, or draft a schema for them."""

import argparse
import json
import statistics
import sys
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any, get_args

from fedcvr_ray.cli.flags import given_units
from fedcvr_ray.errors import InputError
from fedcvr_ray.measures import LabelKind

DESCRIBED_SITES = 10
"""More sites than this are described together."""
LISTED_COLUMNS = 30
_ADDED_UP = ("rows", "unlabelled_rows", "patients", "positives", "events", "censored", "duplicates")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    check = actions.add_parser("check", help="show what is read from the files")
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
        "--kind",
        choices=get_args(LabelKind),
        help="what the label is (default: binary, or survival with --time)",
    )
    schema.add_argument(
        "--time", metavar="COLUMN", help="the time until the event, or until the last contact"
    )
    schema.add_argument(
        "--horizon", type=float, metavar="N", help="the time by which risks are wanted, in its unit"
    )
    for flag, metavar, text in (
        ("--positive", "VALUE", "the label's positive values, or those that mean an event"),
        ("--missing", "VALUE", "the label's values that mean that the outcome is unknown"),
        ("--features", "COLUMN", "the only columns to use (default: all that can be features)"),
        ("--exclude", "COLUMN", "columns not to use"),
    ):
        schema.add_argument(flag, nargs="+", default=[], metavar=metavar, help=text)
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
        shown = summaries if len(summaries) <= DESCRIBED_SITES else [_together(summaries)]
        print("\n\n".join(map(_described, shown)), flush=True)
    notes = [f"Warning: {warning}" for warning in dataset.warnings] + patient_notes(dataset)
    if not dataset.schema.public:
        notes.append("The schema is not marked public = true, so runs will have no guarantee.")
    for note in notes:
        print(note, file=sys.stderr)


def _together(summaries: list[dict[str, Any]]) -> dict[str, Any]:
    """One summary for all sites, in the shape of a site's."""
    sizes, count = [summary["rows"] for summary in summaries], len(summaries)
    together: dict[str, Any] = {
        name: sum(summary[name] or 0 for summary in summaries)
        for name in _ADDED_UP
        if name in summaries[0]
    }
    if "mean" in summaries[0]:
        together["mean"] = statistics.fmean([each["mean"] or 0 for each in summaries], sizes)
    if classes := summaries[0].get("classes"):
        together["classes"] = {c: sum(each["classes"][c] for each in summaries) for c in classes}
    for name in ("absent", "ignored"):
        sites = Counter(column for summary in summaries for column in summary[name])
        together[name] = [c if n == count else f"{c} (at {n:,} sites)" for c, n in sites.items()]
    gaps = [summary["missing"] for summary in summaries]
    return together | {
        "site": f"{count:,} sites",
        "missing": {name: sum(site[name] for site in gaps) for name in gaps[0]},
        "sizes": f"{min(sizes):,} to {max(sizes):,} rows, median {statistics.median(sizes):,g}. "
        "--json describes each site.",
    }


def _listed(columns: list[str]) -> str:
    more = len(columns) - LISTED_COLUMNS
    return ", ".join(columns[:LISTED_COLUMNS]) + (f" and {more:,} more" if more > 0 else "")


def _described(summary: dict[str, Any]) -> str:
    def count(name: str) -> str:
        return f"{summary[name]:,}" if summary[name] else ""

    gaps = [
        f"{name} {gaps:,}"
        for name, gaps in summary["missing"].items()
        if gaps and name not in summary["absent"]
    ]
    details = [
        ("sizes", summary.get("sizes")),
        ("classes", _listed([f"{c} ({n:,})" for c, n in summary.get("classes", {}).items()])),
        ("unlabelled", count("unlabelled_rows")),
        ("patients", count("patients")),
        ("gaps", _listed(gaps) or "none"),
        ("absent", _listed(summary["absent"])),
        ("ignored", _listed(summary["ignored"])),
        ("duplicates", count("duplicates")),
    ]
    heading = "{site}: {rows:,} rows".format(**summary)
    if "positives" in summary:
        heading += f", {summary['positives']:,} positive"
        heading += f" ({summary['positives'] / summary['rows']:.1%})" if summary["rows"] else ""
    elif "events" in summary:
        heading += ", {events:,} events by the horizon, {censored:,} censored before it".format(
            **summary
        )
    elif summary.get("mean") is not None:
        heading += f", mean label {summary['mean']:.4g}"
    lines = [
        textwrap.fill(text, 100, initial_indent=f"  {title:12}", subsequent_indent=" " * 14)
        for title, text in details
        if text
    ]
    return "\n".join([heading, *lines])


def _draft(args: argparse.Namespace) -> None:
    from fedcvr_ray.datasets.reading.drafting import draft_schema

    draft = draft_schema(
        args.paths,
        label=args.label,
        kind=args.kind,
        time=args.time,
        horizon=args.horizon,
        positive=args.positive,
        missing=args.missing,
        features=args.features,
        exclude=args.exclude,
        site_column=args.site_column,
        patient=args.patient,
        public=args.public,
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
