"""Write report.html, figures/ and tables/ for one study, or for several compared."""

import argparse
from pathlib import Path

from fedcvr_ray.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="+",
        type=Path,
        metavar="DIR",
        help="a study's results; the report goes into the first",
    )
    parser.add_argument("--metric", help="what leads the report (default: the runs' report_metric)")
    parser.add_argument(
        "--width", type=float, metavar="INCHES", help="the figures' width (default: 3.5)"
    )
    parser.add_argument(
        "--names",
        nargs="+",
        default=[],
        metavar="NAME=TEXT",
        help="what to call a strategy or an arm, as in fedcvr=Ours",
    )


def main(args: argparse.Namespace) -> int:
    from fedcvr_ray.workflow.results import read_and_mend

    # A wrong folder is reported before the plotting libraries load.
    folders = {folder.resolve(): folder for folder in args.folders}.values()
    studies = [read_and_mend(folder) for folder in folders]
    if not all("=" in given for given in args.names):
        raise InputError("--names takes NAME=TEXT, such as fedcvr=Ours.")

    from fedcvr_ray.analysis.report import make_report

    names = dict(given.split("=", 1) for given in args.names)
    print(make_report(studies, args.metric, args.width, names).save(args.folders[0]))
    return 0
