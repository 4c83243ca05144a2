"""Write report.html, figures/ and tables/ for one study, or for several compared."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="+",
        type=Path,
        metavar="DIR",
        help="a study's results; the report goes into the first",
    )


def main(args: argparse.Namespace) -> int:
    from fedcvr_ray.workflow.results import read_and_mend

    # A wrong folder is reported before the plotting libraries load.
    folders = {folder.resolve(): folder for folder in args.folders}.values()
    studies = [read_and_mend(folder) for folder in folders]

    from fedcvr_ray.analysis.report import write_report

    print(write_report(studies, args.folders[0]))
    return 0
