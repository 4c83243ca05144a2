"""Make the runs of a study that its results folder lacks, then print and report the results."""

import argparse
from dataclasses import fields

from fedcvr_ray.cli.flags import add_setting_flags, given_settings
from fedcvr_ray.cli.sync import add_wandb_flags
from fedcvr_ray.workflow.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "fedcvr tune [STUDY.toml] [--SETTING V...] [--out DIR] [options]"
    parser.add_argument(
        "study",
        nargs="?",
        metavar="STUDY.toml",
        help="a study file. With neither file nor setting: fedcvr_ray/study/default.toml, which "
        "asks what noise, the number of clients and the strategy change on the five heart sources",
    )
    add = parser.add_argument
    add("--out", metavar="DIR", help="the results folder (default: results/<study name>)")
    add("--dry-run", action="store_true", help="print the runs, their epsilon and the time; stop")
    add("--address", help="a running Ray cluster: HOST:PORT or auto (default: a private Ray)")
    add("--cpus", type=int, metavar="N", help="cores to use (default: all that are allotted)")
    add("--oversubscribe", action="store_true", help="let --cpus exceed this machine's cores")
    add(
        "--actors",
        type=lambda text: int(text) if text.isdecimal() else text,
        metavar="auto|client|N",
        help="an actor per institution, one per client, or N in all (default: auto)",
    )
    add(
        "--wandb",
        metavar="auto|offline|online|disabled",
        help="auto logs offline, and waits for that at most 10 s after the last run; offline waits "
        "for all (default: WANDB_MODE, else auto)",
    )
    add_wandb_flags(parser)
    add("--no-report", dest="report", action="store_false", help="skip report.html and figures")
    add_setting_flags(parser)


def main(args: argparse.Namespace) -> int:
    from fedcvr_ray.workflow.requests import study_and_folder

    chosen = {option.name: getattr(args, option.name) for option in fields(Options)}
    options = Options(**{name: value for name, value in chosen.items() if value is not None})
    study, out = study_and_folder(args.study, given_settings(args), args.out, "command line")

    from fedcvr_ray.cli.printing import print_outcome, print_plan
    from fedcvr_ray.workflow.sweep import Sweep

    sweep = Sweep(study, out, options)
    if args.dry_run:
        print_plan(sweep)
        return 0
    outcome = sweep.complete()
    print_outcome(outcome, out, options)
    return 1 if outcome.failed else 0
