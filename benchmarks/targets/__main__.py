"""Measure the targets for speed, memory and scale. Most parts take up to about two minutes."""

from benchmarks.harness.bench import parser_for, sitting
from benchmarks.targets import commands, coordinator, outcomes, scale, shapes

PARTS = {
    "study": commands.study,
    "memory": commands.memory,
    "start-up": commands.start_up,
    "shapes": shapes.shapes,
    "outcomes": outcomes.outcomes,
    "accounting": coordinator.accounting,
    "scale": scale.growth,
    "cores": scale.cores,
    "throughput": coordinator.throughput,
    "occupancy": coordinator.occupancy,
    "costs": coordinator.costs,
}


def main() -> None:
    parser = parser_for("targets", __doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)"
    )
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part called {unknown[0]}. Choose from: {', '.join(PARTS)}")
    with sitting(args) as bench:
        for name in args.parts or PARTS:
            bench.show(name, PARTS[name](bench))


if __name__ == "__main__":
    main()
