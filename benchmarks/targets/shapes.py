"""Built-in models against the same networks on the torch trainer."""

from typing import NamedTuple

import numpy as np

from benchmarks.harness import product
from benchmarks.harness.bench import Bench
from benchmarks.harness.page import at_least, number, table
from benchmarks.peers.workload import LAYERS, SITE_ROWS


class Shape(NamedTuple):
    hidden: tuple[int, ...]
    batch_size: int
    epochs: int
    """Enough for training to outweigh the rest of a run."""
    features: int = LAYERS[0]


SHAPES = [
    Shape((), 32, 20),
    Shape((64, 32), 32, 10),
    Shape((64, 32), 5, 2),
    Shape((64, 32), 512, 50),
    Shape((64, 32), 32, 10, features=200),
    Shape((100, 50, 25), 32, 10),
    Shape((512, 512), 32, 3),
    Shape((512, 512), 5, 1),
    Shape((512, 512), 512, 6),
]


def shapes(bench: Bench) -> str:
    names, cases = [], []
    for shape in SHAPES:
        name = "-".join(map(str, ["mlp", *shape.hidden])) if shape.hidden else "logistic"
        job = {"rounds": 1, "batch_size": shape.batch_size}
        job |= bench.size({"local_epochs": shape.epochs}, {"local_steps": 1})
        data = {} if shape.features == LAYERS[0] else _random_sites(bench, shape.features)
        names.append([f"`{name}`", str(shape.batch_size), str(shape.features)])
        for model in (name, product.torch_model(bench, shape.hidden)):
            cases.append(job | data | {"model": model})
    seconds = [timing.seconds for timing in product.time_runs(bench, cases, bench.repeats)]
    rows = [
        [*name, number(ours, " s"), number(torch, " s"), at_least(torch / ours, 1)]
        for name, ours, torch in zip(names, seconds[::2], seconds[1::2], strict=True)
    ]
    return table(["Model", "Batch", "Features", "Built in", "Torch", "Speed (target)"], rows)


def _random_sites(bench: Bench, features: int) -> dict[str, str]:
    sites, schema = bench.folder(), bench.folder() / "schema.toml"
    names, rng = [f"x{i}" for i in range(features)], np.random.default_rng(0)
    for site, training_rows in enumerate(SITE_ROWS):
        x = rng.standard_normal((training_rows * 5 // 4, features))
        rows, header = np.c_[x, x[:, :3].sum(1) > 0], ",".join([*names, "y"])
        np.savetxt(sites / f"site{site}.csv", rows, "%.3g", ",", header=header, comments="")
    lines = ["public = true", 'label = { name = "y", negative = [0], positive = [1] }']
    lines += [f"features.{name} = {{ centre = 0, scale = 1 }}" for name in names]
    schema.write_text("\n".join(lines))
    return {"sites": str(sites), "schema": str(schema)}
