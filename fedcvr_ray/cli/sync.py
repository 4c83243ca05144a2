"""Upload a study's runs to W&B, and build or update its comparison report there."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a study's results")
    add_wandb_flags(parser)


def add_wandb_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that `tune` and `sync` share."""
    add = parser.add_argument
    add("--project", help="the W&B project (default: as last time, WANDB_PROJECT, or fedcvr-ray)")
    add("--entity", help="the W&B team or user (default: as last time, WANDB_ENTITY, or your own)")
    add(
        "--share-diagnostics",
        action="store_true",
        help="send W&B the diagnostics of your own data, which no guarantee covers",
    )


def main(args: argparse.Namespace) -> int:
    from fedcvr_ray.tracking.tracker import sync

    print(sync(args.folder, args.project, args.entity, args.share_diagnostics))
    return 0
